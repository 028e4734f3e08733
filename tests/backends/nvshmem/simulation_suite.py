"""The collective kernel among simulated ranks, on one GPU and over the double."""

import contextlib
import random

import pytest
import torch

import symmem

from .faults import run_to_a_fault
from .simulation import CALLS, Simulation, expected


class SimulationContract:
    def test_2_to_8_ranks_on_the_streams_of_one_process(self, backend):
        # Only a GPU is quick enough for many calls, and for several strips.
        on_a_gpu = backend.plain_device == "cuda"

        def body(_):
            chance = random.Random(0)
            torch.manual_seed(0)
            for ranks in range(2, 9):
                simulation, calls = Simulation(ranks), []
                pieces = [1, 37, 9_001] + [5_000_000 // ranks] * on_a_gpu
                for step in range(40 if on_a_gpu else 15):
                    name, piece = CALLS[step % 5], pieces[step // 5 % len(pieces)]
                    outputs, inputs = simulation.operands(name, piece, backend.plain_device)
                    right = expected(name, inputs.random_(1000).clone())
                    calls.append((name, outputs, inputs, right))
                # No other kernel may be launched from here on: loading it could wait for these.
                backend.synchronize()
                for name, outputs, inputs, _ in calls:
                    counterparts = chance.random() < 0.5
                    for rank in chance.sample(range(ranks), ranks):
                        simulation.launch(name, outputs, inputs, counterparts, rank)
                backend.synchronize()
                for name, outputs, _, right in calls:
                    assert torch.equal(outputs, right), (ranks, name, outputs.shape)

        backend.launch(body, 1)

    def test_a_simulated_rank_that_stays_away_stops_the_device(self, backend):
        def body(_):
            simulation = Simulation(2, timeout=0.2)
            operands = simulation.operands("all_reduce", 8, backend.plain_device)
            simulation.launch("all_reduce", *operands, counterparts=False, rank=0)
            with contextlib.suppress(RuntimeError):
                backend.synchronize()
            with pytest.raises(symmem.PeerTimeoutError, match="rank 1 did not join"):
                simulation.native.check_faults()

        run_to_a_fault(backend, body, 1)
