"""Synthetic training queries, from WordNet 3.0 (Princeton University) and from the model's own vocabulary."""

import random
import re
from collections.abc import Iterator
from pathlib import Path

from sentencepiece import SentencePieceProcessor

from es_acg.analysis import get_analyzer

# WordNet's lexicographer files of visible things: animals, artifacts, food, locations, objects, people and plants.
VISUAL_LEXICOGRAPHER_FILES = {"05", "06", "13", "15", "17", "18", "20"}


def generate_subjects(wordnet_directory: Path, tokenizer: SentencePieceProcessor) -> Iterator[str]:
    """Yield an endless, deterministic sequence of query subjects, which contains duplicates."""
    generator = random.Random(0)
    tokens = [tokenizer.id_to_piece(token_id) for token_id in range(3, tokenizer.get_piece_size())]
    vocabulary_words = [token[1:] for token in tokens if token.startswith("▁") and len(token) > 2]
    nouns = _read_lemmas(wordnet_directory / "index.noun")
    adjectives = _read_lemmas(wordnet_directory / "index.adj")
    clauses = _read_gloss_clauses(wordnet_directory / "data.noun")
    stop_words = get_analyzer().stop_words
    gloss_words = [word for clause in clauses for word in clause if word not in stop_words]

    def sample_phrase() -> str:
        clause = generator.choice(clauses)
        start = generator.randrange(len(clause))
        words = clause[start : start + generator.randint(2, 5)]
        return "" if {words[0], words[-1]} & stop_words else " ".join(words)

    def sample_word() -> str:
        return generator.choice(vocabulary_words if generator.random() < 0.4 else gloss_words)

    sampler_weights = {
        lambda: generator.choice(vocabulary_words): 20,
        lambda: generator.choice(gloss_words): 10,
        lambda: generator.choice(nouns): 22,
        lambda: generator.choice(adjectives): 2,
        sample_phrase: 40,
        lambda: " ".join(sample_word() for _ in range(generator.choice([2, 2, 2, 3, 3, 4]))): 15,
        lambda: sample_word() + sample_word(): 2,  # A hashtag.
        lambda: f"{sample_word()} {generator.randrange(10 ** generator.randint(1, 4))}": 2,
        lambda: "".join(generator.choices(tokens, k=generator.randint(1, 4))).replace("▁", " "): 3,
        # Out-of-vocabulary characters.
        lambda: generator.choice(["{} 猫", "猫 {}", "{}é", "é{}"]).format(sample_word()): 0.5,
    }
    while True:
        [sample_subject] = generator.choices(list(sampler_weights), list(sampler_weights.values()))
        yield sample_subject()


def _read_entries(path: Path) -> list[str]:
    """Return the lines of a WordNet file, without its indented license header."""
    return [line for line in path.read_text().splitlines() if not line.startswith(" ")]


def _read_lemmas(index_path: Path) -> list[str]:
    return [line.split()[0].replace("_", " ") for line in _read_entries(index_path)]


def _read_gloss_clauses(data_path: Path) -> list[list[str]]:
    """Return the words of each clause in the definitions and examples. Those of visible things occur three times."""
    clauses = []
    for line in _read_entries(data_path):
        gloss = line.partition("|")[2].lower()
        repeat_count = 3 if line.split()[1] in VISUAL_LEXICOGRAPHER_FILES else 1
        clauses += [clause.split() for clause in re.split(r'[;,:()"]', gloss) * repeat_count if clause.strip()]
    return clauses
