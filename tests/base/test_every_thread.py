"""A setting reaches the threads that were running before it, and those that start later."""

import _thread
import queue
import sys
import threading

import torch
from torch.overrides import TorchFunctionMode

from symmem._base.every_thread import ThreadSetting
from symmem.testing import run_ranks


class Answers(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return "seen"


def setting_of(mode):
    def is_on():
        return torch._C._len_torch_function_stack() > 0

    return ThreadSetting(
        lambda: is_on() or mode.__enter__(), lambda: is_on() and mode.__exit__(None, None, None)
    )


def test_it_comes_and_goes_before_a_threads_next_instruction():
    def main(rank):
        tasks, results, one = queue.SimpleQueue(), queue.SimpleQueue(), torch.ones(1)

        def serve():
            while True:
                results.put((tasks.get() + 1, sys.gettrace()))  # No call follows the wait.

        def answers():
            tasks.put(one)
            threading.Thread(target=lambda: results.put((one + 1, None))).start()
            _thread.start_new_thread(lambda: results.put((one + 1, None)), ())
            found = [(one + 1, sys.gettrace()), *(results.get() for _ in range(3))]
            return {(isinstance(result, str), trace) for result, trace in found}

        threading.Thread(target=serve, daemon=True).start()
        setting, usual = setting_of(Answers()), {(False, None)}
        for _ in range(3):
            assert answers() == usual
            setting.start()
            assert answers() == {(True, None)}
            setting.stop()
        assert answers() == usual

    run_ranks(main, 1, backend=None)


def test_a_thread_gives_it_up_as_it_ends():
    def main(rank):
        removed = []
        ThreadSetting(lambda: None, lambda: removed.append(threading.get_ident())).start()
        (thread := threading.Thread()).start()
        thread.join()
        assert removed == [thread.ident]

    run_ranks(main, 1, backend=None)


def test_a_traced_thread_gets_it_at_once_and_keeps_its_debugger():
    def main(rank):
        tasks, results, events = queue.SimpleQueue(), queue.SimpleQueue(), []

        def debugger(frame, event, _):
            events.append((frame.f_code.co_name, event))
            return debugger

        def serve():
            results.put(None)
            results.put(tasks.get() + 1)
            results.put(sys.gettrace() is debugger)

        (thread := threading.Thread(target=lambda: (sys.settrace(debugger), serve()))).start()
        results.get()
        one = torch.ones(1)
        setting_of(Answers()).start()
        tasks.put(one)
        thread.join()
        assert (results.get(), results.get()) == ("seen", True)
        assert ("serve", "return") in events
        assert ("serve", "opcode") not in events

    run_ranks(main, 1, backend=None)
