// Bounces one cache line between two processes. placement.py compiles and calls it.
#include <stdatomic.h>

// The line counts the moves. Rank 0 moves when the count is even, and rank 1 when it is odd.
void bounce(atomic_long* line, int rank, int trips) {
  for (int trip = 0; trip < trips; ++trip) {
    long moves = 0;
    do moves = atomic_load_explicit(line, memory_order_relaxed);
    while (moves % 2 != rank);
    atomic_store_explicit(line, moves + 1, memory_order_relaxed);
  }
}
