"""Writes es_acg/encoders/siglip_openvino/short_tower.npz, which takes 70 minutes on 2 cores.

Usage: python -m benchmarks.artifacts.short_tower.fit WORDNET_DIRECTORY
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor
from transformers import SiglipTextModel

from benchmarks import read_flickr_queries
from benchmarks.artifacts.short_tower.student import StudentModel, compute_length_indices
from benchmarks.artifacts.short_tower.subjects import generate_subjects
from es_acg.encoders.base import DEFAULT_MODEL, DEFAULT_SPEC
from es_acg.encoders.hub import ModelFiles, ensure_cache_entry
from es_acg.encoders.registry import get_text_encoder
from es_acg.encoders.siglip_openvino.tokenizer import MAX_SUBJECT_TOKENS, Tokenizer, is_short_prompt
from es_acg.encoders.siglip_openvino.weights import SHORT_TOWER_PARAMETERS_PATH
from es_acg.utils.serialization import compute_digest

PROMPT_COUNT = 26_000
# The first prompts are held out for validation.
VALIDATION_SIZE = 400
STEP_COUNT = 3000
WARMUP_STEP_COUNT = 20
BATCH_SIZE = 40
LEARNING_RATES = {
    "static_kv_cache": 3e-3,
    "attention_bias": 5e-3,
    "initial_states": 1e-5,
    "down": 4e-4,
    "up": 1e-3,
    "shift": 1e-3,
}


def generate_prompts(wordnet_directory: Path) -> dict[tuple[int, ...], str]:
    """Return distinct short prompts, by their token ids. The judged queries of flickr are excluded."""
    tokenizer = Tokenizer(ModelFiles(DEFAULT_SPEC).fetch_file("spiece.model"))
    excluded = [
        tokenizer.tokenize_text(DEFAULT_SPEC.build_query_prompt(query)) for query in read_flickr_queries().values()
    ]
    subjects = generate_subjects(wordnet_directory, tokenizer.processor)
    prompts = {}
    while len(prompts) < PROMPT_COUNT:
        prompt = DEFAULT_SPEC.build_query_prompt(next(subjects))
        token_ids = tokenizer.tokenize_text(prompt)
        if is_short_prompt(token_ids) and token_ids not in excluded:
            prompts[tuple(token_ids)] = prompt
    return prompts


def compute_targets(prompts: list[str]) -> Tensor:
    """Return the full tower's embeddings of `prompts`, which are stored in the model cache."""

    def write_targets(output_directory: Path) -> None:
        np.save(output_directory / "vectors.npy", get_text_encoder(DEFAULT_MODEL).encode_texts(prompts))

    directory = ensure_cache_entry(f"targets-{compute_digest(prompts)}", write_targets)
    return torch.from_numpy(np.load(directory / "vectors.npy"))


def train_student(student: StudentModel, token_ids: Tensor, targets: Tensor) -> None:
    """Train on two threads, each with half of a batch. The loss is the unsquared L2 distance, to resist outliers."""
    trainable = {name: parameter for name, parameter in student.named_parameters() if parameter.requires_grad}
    parameters = list(trainable.values())
    groups = [{"params": [trainable[name]], "lr": LEARNING_RATES[name.split(".")[-1]]} for name in trainable]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / WARMUP_STEP_COUNT, 1) * (1 - step / STEP_COUNT)
    )
    training_size = PROMPT_COUNT - VALIDATION_SIZE
    epoch_count = 1 + STEP_COUNT * BATCH_SIZE // training_size
    sample_order = torch.cat([VALIDATION_SIZE + torch.randperm(training_size) for _ in range(epoch_count)])

    def compute_gradients(indices: Tensor) -> tuple[Tensor, ...]:
        loss = (student(token_ids[indices]) - targets[indices]).norm(dim=1).mean()
        return torch.autograd.grad(loss, parameters)

    with ThreadPoolExecutor(2) as executor:
        for step, batch in enumerate(sample_order.split(BATCH_SIZE)[:STEP_COUNT], 1):
            half_gradients = executor.map(compute_gradients, batch.chunk(2))
            for parameter, first_gradient, second_gradient in zip(parameters, *half_gradients, strict=True):
                parameter.grad = first_gradient + second_gradient
            optimizer.step()
            scheduler.step()
            if step % 200 == 0:
                print_validation(step, student, token_ids, targets)


@torch.no_grad()
def print_validation(step: int, student: StudentModel, token_ids: Tensor, targets: Tensor) -> None:
    mean = targets.mean(dim=0)
    cosines = torch.cosine_similarity(student(token_ids[:VALIDATION_SIZE]) - mean, targets[:VALIDATION_SIZE] - mean)
    print(f"Step {step}: centered validation cosine {cosines.mean():.4f}, minimum {cosines.min():.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wordnet_directory", type=Path, help="the directory of index.noun, as in Debian's wordnet-base")
    prompts = generate_prompts(parser.parse_args().wordnet_directory)
    token_ids = torch.tensor(list(prompts))
    targets = compute_targets(list(prompts.values()))
    torch.manual_seed(0)
    length_indices = compute_length_indices(token_ids)
    examples = torch.cat([token_ids[length_indices == index][-32:] for index in range(MAX_SUBJECT_TOKENS)])
    student = StudentModel(SiglipTextModel.from_pretrained(DEFAULT_MODEL, revision=DEFAULT_SPEC.revision), examples)
    print_validation(0, student, token_ids, targets)  # This first batch also sets the scales of the LoRA layers.
    torch.set_num_threads(1)
    with threadpool_limits(1):
        train_student(student, token_ids, targets)
    arrays = {name: tensor.detach().half().numpy() for name, tensor in student.export_parameters().items()}
    np.savez(SHORT_TOWER_PARAMETERS_PATH, **arrays)


if __name__ == "__main__":
    main()
