"""Random programs with every kind of holder, and a thread that drops tensors at any moment."""

import gc
import queue
import threading

import symmem
from symmem.testing import run_ranks
from tests.backends.contract import Backend
from tests.backends.host.holders import HoldersProgram
from tests.support import kernel
from tests.torch.bridge.support import compiled_bridge


class ThreadedProgram(HoldersProgram):
    """References are checked and dropped by a thread, a third of them through the collector."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.doomed = queue.Queue()
        self.wrong = []
        self.checked = 0

    def run(self, steps):
        gc.freeze()  # So that a collection looks only at what the program makes.
        threading.Thread(target=self.reap, daemon=True).start()
        weights = {self.allocate: 4, self.rendezvous: 4, self.view: 8, self.drop: 32}
        weights |= {self.allocate_alone: 1, self.collective: 2, self.pool: 1}
        weights |= {step: weight / 3 for step, weight in self.more_steps().items()}
        for step in range(1, steps + 1):
            self.step(weights)
            if step % 1000 == 0:
                self.audit()
        self.audit()
        self.finish()
        assert kernel.heap_pages() < kernel.MIB
        return self.made, self.checked

    def reap(self):
        while True:
            box = self.doomed.get()
            try:
                self.check(*box)
            except AssertionError as error:
                self.wrong.append(str(error))
            if self.checked % 3 == 0:
                box.append(box)
            else:
                box.clear()
            del box
            self.doomed.task_done()

    def drop(self):
        rank, draw = self.random.randrange(self.world), self.random.randrange(1 << 20)
        chosen = self.pick(lambda each: each.references[rank])
        if chosen is None or len(self.tracked) < 12:
            return
        chosen.references[rank] -= 1
        if rank == self.rank:
            held = self.references[chosen.number]
            self.doomed.put([chosen, *held.pop(draw % len(held))])
        if not any(chosen.references):
            self.tracked.remove(chosen)
            del self.references[chosen.number]
            for group in chosen.groups:
                self.handles.pop((chosen.number, group), None)

    def check(self, *arguments):
        self.checked += 1
        super().check(*arguments)

    def settle(self):
        self.doomed.join()
        gc.collect()

    def audit(self):
        self.settle()
        assert not self.wrong
        active = sum(bool(each.references[self.rank]) for each in self.tracked)
        assert symmem.num_active_allocations() == active
        super().audit()


def soak(steps, seed, *, strict):
    """Returns how many tensors each rank made, and how many views all ranks checked."""
    backend = Backend("cpu", strict, kernel.heap_pages)
    with compiled_bridge():
        results = run_ranks(
            lambda rank: ThreadedProgram(backend, seed, rank).run(steps),
            4,
            strict=strict,
            timeout=120 + steps / 200,
        )
    return results[0][0], sum(checked for _, checked in results)
