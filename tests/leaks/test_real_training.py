"""The growth check on distilgpt2 from the model hub, under DDP and under FSDP2."""

import collections
import copy
import io

import pytest
import torch
from torch.utils.data import DataLoader

from symmem._runtime import settling
from symmem.testing import LeakError, assert_no_growth, run_ranks

STEPS = 5 + 3 * 2
TEXT = "A leak check is worth keeping on only if it passes the training loops that do not leak. "


class Trainer:
    def __init__(self, rank, parallelism, folder):
        from torch.distributed.fsdp import fully_shard
        from transformers import GPT2LMHeadModel, GPT2Tokenizer

        model = GPT2LMHeadModel.from_pretrained(folder)
        self.blocks = model.transformer.h
        # Only the last blocks learn, so that two ranks are quick and fit in 4 GiB.
        model.requires_grad_(False)
        self.blocks[-2:].requires_grad_(True)
        if parallelism == "ddp":
            self.model = torch.nn.parallel.DistributedDataParallel(model.train())
        else:
            for block in self.blocks:
                fully_shard(block)
            self.model = fully_shard(model.train())
        self.optimizer = torch.optim.AdamW(self.blocks[-2:].parameters(), lr=1e-4)
        tokens = torch.tensor(GPT2Tokenizer.from_pretrained(folder)(TEXT * 40).input_ids)
        rows = tokens.unfold(0, 8, 8)[rank::2]
        self.batches = iter(DataLoader(rows, batch_size=1, num_workers=1))
        self.recent = collections.deque(maxlen=3)
        self.losses = []

    def step(self):
        self.optimizer.zero_grad()
        self.batch = next(self.batches)
        self.last = self.model(self.batch, labels=self.batch)
        self.last.loss.backward()
        self.optimizer.step()
        self.recent.append(self.last.loss.detach())
        self.losses.append(self.last.loss.item())


def plant_leaks(trainer):
    """For each leak: its holder, and what a step does to cause it."""
    trainer.total, trainer.snapshots, trainer.restored = 0, [], []
    trainer.seen = [trainer.batch]
    layer, activations, file = trainer.blocks[-1].ln_1, [], io.BytesIO()
    torch.save({"bias": torch.zeros(768)}, file)

    def undetached_loss():
        trainer.total = trainer.total + trainer.last.loss

    def hook_that_keeps_outputs():
        handle = layer.register_forward_hook(lambda *seen: activations.append(seen[2].detach()))
        trainer.step()
        handle.remove()

    def after_a_step(leak):
        return lambda: (trainer.step(), leak())

    return {
        "trainer.seen[*]": after_a_step(lambda: trainer.seen.append(trainer.batch)),
        "trainer.total": after_a_step(undetached_loss),
        "activations[*]": hook_that_keeps_outputs,
        "trainer.snapshots[*]": after_a_step(
            lambda: trainer.snapshots.append(copy.deepcopy(layer.state_dict()))
        ),
        "trainer.restored[*]": after_a_step(
            lambda: trainer.restored.append(torch.load(io.BytesIO(file.getvalue())))
        ),
    }


def check(rank, parallelism, folder):
    trainer = Trainer(rank, parallelism, folder)
    assert_no_growth(trainer.step, steps=3)
    settling.SECONDS = 0
    reports = {}
    own = list(plant_leaks(trainer).items())[
        rank::2
    ]  # The check is local, so the ranks share them.
    for holder, step in own:
        with pytest.raises(LeakError) as caught:
            assert_no_growth(step, warmup=0, steps=2)
        reports[holder] = str(caught.value)
        del caught  # Its traceback would keep this model while the next one trains.
    while len(trainer.losses) < STEPS:
        trainer.step()
    return trainer.losses, reports


@pytest.mark.slow
@pytest.mark.with_dynamo
def test_clean_steps_pass_and_each_leak_names_its_holder(distilgpt2):
    def both(rank):
        return [check(rank, parallelism, distilgpt2) for parallelism in ("ddp", "fsdp2")]

    for (losses, first), (_, second) in zip(
        *run_ranks(both, 2, backend="symmem", timeout=600), strict=True
    ):
        assert sum(losses[-4:]) < sum(losses[:4])
        assert len(first | second) == 5
        for holder, report in (first | second).items():
            lines = report.splitlines()
            assert holder in "\n".join(lines[:5]), report
            assert len(lines) <= 30, report
