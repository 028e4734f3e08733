#!/bin/sh
# Plays the C++ compiler. It notes its pid in $STAND_IN/runs, writes half of its output, and writes
# the rest once $STAND_IN/hold is gone. It fails if its arguments include the text in $STAND_IN/refuse.
all="$*"
while [ "$1" != -o ]; do shift; done
printf 'first half, ' > "$2"
echo $$ >> "$STAND_IN/runs"
if [ -e "$STAND_IN/refuse" ]; then
  case "$all" in *"$(cat "$STAND_IN/refuse")"*) echo "allocator.cpp:1: error: out of luck"; exit 3 ;; esac
fi
while [ -e "$STAND_IN/hold" ]; do sleep 0.05; done
printf 'second half' >> "$2"
