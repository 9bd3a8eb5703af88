"""TRL's side of language_models.py: GRPO with adapters on every linear layer. It imports no JAX."""

import tempfile
import time

import datasets
import language_models_tasks as tasks
import peft
import torch
import transformers
import trl


class AfterEachStep(transformers.TrainerCallback):
    """Calls `function(step, the batch's mean score)`, and stops if that is true."""

    def __init__(self, function):
        self.function = function

    def on_log(self, args, state, control, logs, **_):
        if "reward" in logs:
            control.should_training_stop |= bool(self.function(state.global_step, logs["reward"]))


def trainer(rows, score, folder, *, dtype, autocast, part, recompute, rate=1e-3, seed=0, **options):
    """`part` is the number of answers in one backward pass; a batch is always sampled whole."""
    transformers.set_seed(seed)
    model = transformers.AutoModelForCausalLM.from_pretrained(tasks.MODEL, dtype=getattr(torch, dtype))
    config = trl.GRPOConfig(
        folder,
        per_device_train_batch_size=part,
        gradient_accumulation_steps=tasks.PROMPTS * tasks.ANSWERS // part,
        num_generations=tasks.ANSWERS,
        beta=tasks.KL,
        learning_rate=rate,
        lr_scheduler_type="constant",
        bf16=autocast,
        activation_checkpointing=recompute,
        use_cpu=not torch.cuda.is_available(),
        seed=seed,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    adapters = peft.LoraConfig(r=tasks.RANK, lora_alpha=tasks.RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    return trl.GRPOTrainer(model, score, config, datasets.Dataset.from_list(rows), peft_config=adapters)


def step(prompt, length, steps, **settings):
    options = {"max_steps": steps, "max_completion_length": length, "generation_kwargs": {"min_new_tokens": length}}
    with tempfile.TemporaryDirectory() as folder:
        job, ends = trainer(tasks.filler(prompt), tasks.noise, folder, **settings, **options), []
        job.add_callback(AfterEachStep(lambda *_: ends.append(time.perf_counter())))
        job.train()
    return {"seconds": (ends[-1] - ends[0]) / (steps - 1)}


def reach(task, steps, seconds, held_out, **settings):
    rows, others, checker, target = tasks.task(task, held_out)
    race = tasks.Race(target, steps, seconds)
    with tempfile.TemporaryDirectory() as folder:
        job = trainer(rows, checker, folder, **settings, max_steps=steps, max_completion_length=tasks.LENGTH)

        def judge(step, score):
            return race.is_over(step, race.now(), score, lambda: evaluate(job, others, checker))

        job.add_callback(AfterEachStep(judge))
        job.train()
    return race.result


@torch.no_grad()
def evaluate(job, rows, checker):
    """Returns the mean score of sampled answers, and their mean log-ratio to the model without its adapters."""
    model, tokenizer, rows = job.model.eval(), job.processing_class, rows * tasks.HELD_OUT_ANSWERS
    options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt", "return_dict": True}
    inputs = tokenizer.apply_chat_template([row["prompt"] for row in rows], **options).to(model.device)
    assert inputs["attention_mask"][:, -1].all(), "the padding must be on the left"
    tokens = model.generate(**inputs, generation_config=job.generation_config)
    answers = tokens[:, inputs["input_ids"].shape[1] :]
    real = (answers == tasks.END).cumsum(1) == (answers == tasks.END)
    mask = torch.cat([inputs["attention_mask"], real], 1)

    def log_prob():
        total, positions, size = 0.0, (mask.cumsum(1) - 1).clamp(min=0), answers.shape[1]
        for part in torch.arange(len(rows)).split(8):
            given = {"attention_mask": mask[part], "position_ids": positions[part], "logits_to_keep": size + 1}
            logits = model(tokens[part], **given).logits[:, :-1].float()
            total += logits.log_softmax(-1).gather(2, answers[part, :, None])[..., 0][real[part]].sum().item()
        return total / len(rows)

    tuned = log_prob()
    with model.disable_adapter():
        kl = tuned - log_prob()
    model.train()
    ids = [answer[kept].tolist() for answer, kept in zip(answers, real, strict=True)]
    texts = [[{"content": tokenizer.decode(answer, skip_special_tokens=True)}] for answer in ids]
    scores = checker(texts, completion_ids=ids, **{name: [row[name] for row in rows] for name in rows[0]})
    return {"score": sum(scores) / len(rows), "kl": kl}


if __name__ == "__main__":
    tasks.serve(torch.cuda.max_memory_allocated, step, reach)
