"""Collectives that callbacks and threads start: they pair correctly, or raise on all ranks.

The calls of a test have equal signatures, so only their results can show a wrong pairing.
"""

import asyncio
import random
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import symmem
from tests.support.ranks import eventually, launcher_store, run_on

pytestmark = pytest.mark.every_torch


def start(value, group=None):
    return dist.all_reduce(torch.tensor([float(value)]), group=group, async_op=True).get_future()


def check_sum(value, group=None, size=1, new=torch.full):
    dist.all_reduce(tensor := new((size,), float(value)), group=group)
    assert tensor.unique().tolist() == [value * dist.get_world_size()]


def on_threads(**bodies):
    """Runs each function on a thread of its name, and returns what each raised."""
    raised = dict.fromkeys(bodies)

    def run(name):
        try:
            bodies[name]()
        except Exception as error:
            raised[name] = error

    threads = [threading.Thread(target=run, args=(name,), name=name) for name in bodies]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return list(raised.values())


@pytest.mark.parametrize("hosts", ["aaa", "aab"])
def test_random_programs_of_callbacks_pair_whatever_their_timing(hosts):
    def body(rank):
        groups, timing, made = [None, dist.new_group()], random.Random(rank), []

        def strand(seed, depth):
            """What it does depends only on the seed, and when it does it only on the rank."""
            program, futures = random.Random(seed), []
            for _ in range(6 - 2 * depth):
                time.sleep(timing.choice([0, 0, 0, 0.002]))
                value, group = program.randrange(1 << 20), program.choice(groups)
                step = program.choice(["sum", "large", "sparse", "start", "attach", "attach"])
                if step == "start" or not futures:
                    futures.append(start(value, group))
                    made.append((futures[-1], value))
                elif step == "attach":
                    parent = futures.pop(program.randrange(len(futures)))
                    if timing.random() < 0.3:
                        parent.add_done_callback(lambda _: None)
                    futures.append(parent.then(lambda _, seed=value: strand(seed, depth + 1)))
                elif step == "sparse":
                    dist.all_reduce(sparse := torch.tensor([value]).to_sparse(), group=group)
                    assert sparse.to_dense().item() == 3 * value
                elif step == "large":
                    check_sum(value, group, 100_000, program.choice([torch.full, symmem.full]))
                else:
                    check_sum(value, group)
            torch.futures.wait_all(futures)

        for seed in range(25):
            strand(seed, 0)
        assert all(future.value()[0].item() == 3 * value for future, value in made)
        return len(made)

    assert min(run_on(hosts, body)) > 50


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_callbacks_pair_with_late_and_reversed_attachments_and_block_nothing(hosts):
    def body(rank):
        futures = [start(value) for value in range(4)]
        if rank == 0:
            torch.futures.wait_all(futures)  # So its callbacks run as they are attached.
        chained = [
            futures[value].then(lambda _, value=value: check_sum(value)) for value in (3, 1, 2, 0)
        ]
        check_sum(9)
        torch.futures.wait_all(chained)

        # A callback that needs a later call, and one that only a later call lets start.
        gate, later = torch.futures.Future(), threading.Event()
        chained = gate.then(lambda _: (later.wait(), check_sum(1)))
        opener = threading.Thread(target=gate.set_result, args=(None,))
        check_sum(2)
        opener.start()
        check_sum(3)
        later.set()
        check_sum(4)
        chained.wait()
        opener.join()

        # One rank makes in a callback the call that the other makes after waiting.
        for value in range(5):
            future = start(0)
            if rank == value % 2:
                future.then(lambda _, value=value: check_sum(value)).wait()
            else:
                future.wait()
                check_sum(value)

    run_on(hosts, body)


def test_callbacks_that_cannot_be_paired_raise_on_all_ranks():
    def body(rank):
        # Only rank 0 has a callback, and its call comes after one that follows it in the program.
        group, gate = dist.new_group(), torch.futures.Future()
        chained = gate.then(lambda _: check_sum(1, group)) if rank == 0 else None
        check_sum(2, group)
        gate.set_result(None)
        with pytest.raises(RuntimeError, match=r"(?s)cannot be paired.*rank 0: .* in a callback"):
            chained.wait() if chained else check_sum(1, group)

        # Rank 1's callback never starts, and rank 0's keeps it from making the next call.
        group, gate = dist.new_group(timeout=timedelta(seconds=60)), torch.futures.Future()
        group.set_timeout(timedelta(seconds=0.5))
        chained = gate.then(lambda _: check_sum(1, group))
        if rank == 0:
            gate.set_result(None)
        with pytest.raises(RuntimeError, match=" timeout "):
            check_sum(2, group) if rank else chained.wait()

    run_on("aa", body)


@pytest.mark.parametrize("hosts", ["aa", "aab"])
def test_threads_that_race_raise_on_all_ranks(hosts):
    def body(rank):
        def refused(errors, group):
            assert [type(error) for error in errors] == [symmem.AsymmetryError] * len(errors)
            assert 'on the thread "' in str(errors[0])
            with pytest.raises(symmem.AsymmetryError, match="Two threads use it at once"):
                dist.barrier(group)

        def in_opposite_orders(call):
            """The two calls never overlap, and rank 0 makes them in the other order."""
            first_done = threading.Event()

            def run(value):
                if value != (rank == 0):
                    first_done.wait()
                try:
                    call(value)
                finally:
                    first_done.set()

            return on_threads(left=lambda: run(0), right=lambda: run(1))

        group = dist.new_group()
        errors = in_opposite_orders(lambda value: check_sum(value, group))
        refused([errors[rank != 0]], group)  # The first call could not know of the second.

        # On rank 0, both threads have ended before its peers make a call.
        group, store, works = dist.new_group(), launcher_store(), []
        store.wait(["ended"] * (rank != 0))
        in_opposite_orders(
            lambda _: works.append(dist.all_reduce(torch.ones(1), group=group, async_op=True))
        )
        store.set("ended", "")
        for work in works:
            with pytest.raises(symmem.AsymmetryError):
                work.wait()
        refused([work.exception() for work in works], group)

        # These names say nothing, but on rank 0 the calls overlap.
        group = dist.new_group()
        if rank == 0:
            errors = on_threads(a=lambda: check_sum(0, group), b=lambda: check_sum(1, group))
            assert any(isinstance(error, symmem.AsymmetryError) for error in errors)
        else:
            time.sleep(0.5)
            errors = on_threads(c=lambda: check_sum(0, group)) + on_threads(
                d=lambda: check_sum(0, group)
            )
            assert isinstance(errors[1], symmem.AsymmetryError)

    run_on(hosts, body)


def test_racing_tasks_and_threads_of_one_name_get_no_result():
    def body(rank):
        def race(start):
            """The ranks call in opposite orders, and the second call is made a moment later."""
            group, first_started = dist.new_group(), threading.Event()
            both_running, outcomes = threading.Barrier(2), []

            def run(value):
                both_running.wait()
                if value != rank:
                    first_started.wait()
                    time.sleep(0.05)
                work = dist.all_reduce(torch.tensor([value]), group=group, async_op=True)
                first_started.set()
                with pytest.raises(symmem.AsymmetryError, match="Two threads use it at once"):
                    work.wait()
                outcomes.append(value)

            for wait in [start(run, value) for value in range(2)]:
                wait()
            assert sorted(outcomes) == [0, 1]

        def on_a_thread(run, value):
            (thread := threading.Thread(target=run, args=(value,), name="worker")).start()
            return thread.join

        race(on_a_thread)

        # On both ranks, the worker of the same name takes the task that calls first.
        with ThreadPoolExecutor(2) as pool:
            gates = [threading.Event() for _ in range(2)]
            for gate in gates:
                pool.submit(gate.wait)

            def in_the_pool(run, value):
                task = pool.submit(run, value)
                gates[value != rank].set()
                eventually(lambda: task.running() or task.done())
                return task.result

            race(in_the_pool)

    run_on("aa", body)


def test_threads_that_leave_a_group_alone_are_no_rivals():
    def body(rank):
        groups = [dist.new_group() for _ in range(2)]
        order = [rank, 1 - rank]  # So each group has a differently named thread on each rank.

        def use(number):
            both_running.wait()
            for value in range(3):
                check_sum(value + number, groups[number])
            both_running.wait()

        both_running = threading.Barrier(2, timeout=20)
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(use, order))
        assert on_threads(a=lambda: use(order[0]), b=lambda: use(order[1])) == [None, None]

        async def beside_an_upload():
            done = threading.Event()
            uploads = [asyncio.create_task(asyncio.to_thread(done.wait)) for _ in range(rank)]
            await asyncio.sleep(0)
            try:
                await asyncio.to_thread(check_sum, 1)
            finally:
                done.set()
            await asyncio.gather(*uploads)

        asyncio.run(beside_an_upload())

        # Rank 0's idle thread has the name of the one that calls on rank 1.
        done = threading.Event()
        if rank == 0:
            threading.Thread(target=done.wait, name="saver", daemon=True).start()
            for value in range(3):
                check_sum(value)
        else:
            assert on_threads(saver=lambda: [check_sum(value) for value in range(3)]) == [None]
        done.set()

        # One worker runs its tasks in turn, however the ranks number them.
        with ThreadPoolExecutor(1) as pool:
            values = [None] * rank + [1, 2, 3]
            list(pool.map(lambda value: value and check_sum(value), values))

    run_on("aa", body)


def test_the_tasks_of_one_worker_pair_in_order_whatever_their_names():
    def body(rank):
        def give():
            dist.broadcast(torch.tensor([rank + 1]), rank)

        def take():
            dist.broadcast(value := torch.tensor([0]), 1 - rank)
            assert value.item() == 2 - rank

        def start(value):
            return value and dist.all_reduce(torch.tensor([value]), async_op=True)

        with ThreadPoolExecutor(1) as pool:
            for task in [pool.submit(each) for each in ([take, give] if rank else [give, take])]:
                task.result()
            if rank:
                launcher_store().wait(["started"])
            works = list(pool.map(start, [None] * rank + [1, 2, 3]))[rank:]
            launcher_store().set("started", "")
            assert [each.get_future().wait()[0].item() for each in works] == [2, 4, 6]

    run_on("aa", body)


def test_a_failed_task_does_not_keep_its_arguments():
    def body(_):
        with ThreadPoolExecutor(2) as pool:
            task = pool.submit(torch.sum, tensor := torch.ones(2), dim=5)
        alive = weakref.ref(tensor)
        del tensor
        assert isinstance(task.exception(), IndexError)
        assert alive() is None

    run_on("a", body)


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_threads_may_take_turns(hosts):
    def body(rank):
        timing = random.Random(rank)
        with ThreadPoolExecutor(3) as pool:
            started = threading.Barrier(3)
            list(pool.map(lambda _: started.wait(), range(3)))
            for value in range(40):
                way = timing.randrange(3)
                if way == 0:
                    check_sum(value)
                elif way == 1:
                    pool.submit(check_sum, value).result()
                else:
                    name = f"thread {value}"
                    assert on_threads(**{name: lambda value=value: check_sum(value)}) == [None]

        # Two threads that both live on, and hand over calls that are still in progress.
        turns, futures = [threading.Semaphore(1), threading.Semaphore(0)], []

        def alternate(me):
            for value in range(me, 20, 2):
                turns[me].acquire()
                futures.append(start(value))
                turns[1 - me].release()

        assert on_threads(even=lambda: alternate(0), odd=lambda: alternate(1)) == [None, None]
        assert [future.wait()[0].item() for future in futures] == list(range(0, 40, 2))

    run_on(hosts, body)


@pytest.mark.slow
@pytest.mark.parametrize("hosts", ["aa", "aab"])
def test_powersgd_trains_as_it_does_when_no_callback_is_concurrent(hosts):
    def body(rank):
        from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power

        def waiting_hook(state, bucket):
            (future := power.powerSGD_hook(state, bucket)).wait()
            return future

        def train(hook, find_unused):
            torch.manual_seed(0)
            layers = torch.nn.Sequential(*[torch.nn.Linear(512, 512) for _ in range(4)])
            model = torch.nn.parallel.DistributedDataParallel(
                layers, bucket_cap_mb=1, find_unused_parameters=find_unused
            )
            model.register_comm_hook(power.PowerSGDState(None, start_powerSGD_iter=2), hook)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
            batch, losses = torch.randn(len(hosts), 4, 512)[rank], []
            for _ in range(8):
                optimizer.zero_grad()
                (loss := model(batch).square().mean()).backward()
                optimizer.step()
                losses.append(loss.item())
            assert losses[-1] < losses[2]
            return [each.double().sum().item() for each in model.parameters()]

        trained = [train(power.powerSGD_hook, find_unused) for find_unused in (False, True)]
        assert trained == [train(waiting_hook, find_unused) for find_unused in (False, True)]
        return trained

    first, *others = run_on(hosts, body)
    assert all(other == first for other in others)
