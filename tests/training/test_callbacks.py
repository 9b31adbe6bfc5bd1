"""The callbacks, in the real `Trainer` of transformers and in Lightning's."""

import math
import pickle

import pytest
import torch
from torch.nn import functional as F
from watching import Net, events_of

import numgap

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.filterwarnings("error:numgap")]


def hugging_face(folder, callbacks, steps=6, resume=None, **arguments):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    examples = [
        {"input_ids": ids, "labels": ids, "unused": "text"} for ids in torch.randint(32, (40, 8))
    ]
    settings = TrainingArguments(
        str(folder / "checkpoints"),
        max_steps=steps,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=3,
        learning_rate=1e-2,
        lr_scheduler_type="constant_with_warmup",
        warmup_steps=3,
        eval_strategy="steps",
        eval_steps=2,
        logging_steps=1,
        save_steps=4,
        disable_tqdm=True,
        use_cpu=True,
        **arguments,
    )
    trainer = Trainer(
        model, settings, train_dataset=examples, eval_dataset=examples, callbacks=callbacks
    )
    trainer.train(resume)
    return trainer


def test_the_trainers_steps_losses_and_rates_are_logged_and_nothing_changes(tmp_path):
    callback = numgap.callbacks.TransformersCallback(log_dir=tmp_path / "log")
    watched, plain = hugging_face(tmp_path, [callback]), hugging_face(tmp_path, [])
    assert all(map(torch.equal, watched.model.parameters(), plain.model.parameters()))
    log, own = (
        numgap.load_log(tmp_path / "log"),
        [x for x in plain.state.log_history if "loss" in x],
    )
    for ours, theirs in (("loss", "loss"), ("lr", "learning_rate")):
        expected = {entry["step"] - 1: entry[theirs] for entry in own}
        assert log.series("", ours, "value") == pytest.approx(expected, 1e-4)
    assert set(log.series("", "backward", "passes").values()) == {3}
    # An evaluation would add its 40 examples to the norm.
    norms = log.series("transformer.h.0.attn.c_attn", "activation", "l2_norm").values()
    assert max(norms) < 1.1 * math.sqrt(3 * 2 * 8 * 16)
    assert (log.events, watched.model._forward_hooks) == ([], {})


def test_the_trainer_resumes_its_log_and_a_fresh_start_is_a_new_run(tmp_path):
    def callback():
        return numgap.callbacks.TransformersCallback(log_dir=tmp_path / "log")

    hugging_face(tmp_path, [callback()])
    first = numgap.load_log(tmp_path / "log").series("", "loss", "value")
    hugging_face(tmp_path, [callback()], 8, resume=str(tmp_path / "checkpoints" / "checkpoint-4"))
    log = numgap.load_log(tmp_path / "log")
    resumed = log.series("", "loss", "value")
    assert (list(resumed), log.earlier_runs) == (list(range(8)), [])
    assert [resumed[step] for step in first] == pytest.approx(list(first.values()), 1e-5)
    hugging_face(tmp_path, [callback()], 1)
    assert len(numgap.load_log(tmp_path / "log").earlier_runs) == 1


def test_a_training_that_raised_does_not_block_the_next(tmp_path):
    from transformers import TrainerCallback

    class Spoils(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 2:
                model.transformer.h[1].mlp.c_fc.weight.data[0, 0] = math.inf
            assert state.global_step < 4

    broken = numgap.callbacks.TransformersCallback(log_dir=tmp_path / "log")
    with pytest.raises(AssertionError):
        hugging_face(tmp_path, [broken, Spoils()])
    assert events_of(broken.watcher) == [("nonfinite", 2, "transformer.h.1.mlp.c_fc", "weight")]
    hugging_face(tmp_path, [numgap.callbacks.TransformersCallback(log_dir=tmp_path / "log")], 1)
    assert numgap.load_log(tmp_path / "log").first_nan is None


def test_a_mistake_in_the_arguments_shows_when_the_callback_is_made():
    with pytest.raises(TypeError, match="logdir"):
        numgap.callbacks.TransformersCallback(logdir="log")
    with pytest.raises(numgap.InputError, match="no enabled section"):
        numgap.callbacks.TransformersCallback({"a": {"enabled": False}})


def lightning_run(folder, callbacks, epochs=2, resume=None, bad_batch=None, **arguments):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.losses = Net(), []

        def training_step(self, batch, index):
            target = batch[:, :4] * (math.nan if index == bad_batch else 1)
            self.losses.append(F.mse_loss(self.net(batch), target))
            return self.losses[-1]

        def validation_step(self, batch, index):
            self.net(batch * 1e4)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-3)

    torch.manual_seed(0)
    module, data = Module(), torch.utils.data.DataLoader(torch.randn(20, 32), batch_size=4)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        default_root_dir=folder,
        accelerator="cpu",
        max_epochs=epochs,
        accumulate_grad_batches=2,
        val_check_interval=3,
        callbacks=callbacks,
        **quiet | arguments,
    )
    trainer.fit(module, data, data, ckpt_path=resume)
    return trainer, module


def test_lightnings_updates_are_the_steps_and_validation_is_left_out(tmp_path):
    callback = numgap.callbacks.LightningCallback(log_dir=tmp_path / "log")
    trainer, watched = lightning_run(tmp_path, [callback], gradient_clip_val=0.01)
    plain = lightning_run(tmp_path / "plain", [], gradient_clip_val=0.01)[1]
    assert all(map(torch.equal, watched.parameters(), plain.parameters()))
    log = numgap.load_log(tmp_path / "log")
    assert list(log.series("", "backward", "passes").values()) == [2, 2, 1] * 2
    assert log.series("", "loss", "value")[0] == pytest.approx(sum(plain.losses[:2]).item() / 2)
    assert log.series("", "grad", "total_norm")[5] == pytest.approx(0.01, 1e-3)
    assert (max(log.series("net.stem", "activation", "max").values()) < 10, log.events) == (
        True,
        [],
    )

    trainer.save_checkpoint(tmp_path / "last.ckpt")
    spawned = pickle.dumps(numgap.callbacks.LightningCallback(log_dir=tmp_path / "log"))
    lightning_run(tmp_path, [pickle.loads(spawned)], 3, tmp_path / "last.ckpt")
    assert list(numgap.load_log(tmp_path / "log").series("", "loss", "value")) == list(range(9))


def test_a_nan_in_lightnings_training_step_has_its_line(tmp_path):
    callback = numgap.callbacks.LightningCallback(log_dir=None)
    lightning_run(tmp_path, [callback], 1, bad_batch=3, precision="bf16-mixed")
    report = callback.watcher.first_nan
    assert (report.step, report.op, report.source.file) == (1, "aten.mse_loss", __file__)


def test_lightning_resumes_at_its_batch_where_optimizers_step_unequally_often(tmp_path):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.automatic_optimization = Net(depth=0), False

        def training_step(self, batch, index):
            for optimizer in self.optimizers()[: 1 + (index == 3)]:
                optimizer.zero_grad()
                self.manual_backward(self.net(batch).square().mean())
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD(part.parameters()) for part in (self.net.stem, self.net.head)]

    data = torch.utils.data.DataLoader(torch.randn(16, 32), batch_size=4)
    for epochs, resume in ((1, None), (2, tmp_path / "last.ckpt")):
        callbacks = [numgap.callbacks.LightningCallback(log_dir=tmp_path / "log")]
        options = {"default_root_dir": tmp_path, "accelerator": "cpu", "logger": False}
        trainer = lightning.Trainer(max_epochs=epochs, callbacks=callbacks, **options)
        trainer.fit(Module(), data, ckpt_path=resume)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert list(numgap.load_log(tmp_path / "log").series("", "loss", "value")) == list(range(8))
