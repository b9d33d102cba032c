"""Builds es_acg/ranking/reference_pca.json.

Run it after a change to reference_subjects.txt, to the query prompt template or to the default model.
"""

import json
from pathlib import Path

import es_acg.ranking
from es_acg.document import Json
from es_acg.encoders.registry import DEFAULT_MODEL, get_text_encoder
from es_acg.ranking.query_similarity import fit_reference_pca

OUTPUT_PATH = Path(es_acg.ranking.__file__).with_name("reference_pca.json")


def build_reference_pca() -> Json:
    """Fit a PCA to the default model's embeddings of the reference prompts, and return its stored form."""
    encoder = get_text_encoder(DEFAULT_MODEL)
    pca = fit_reference_pca(lambda subjects: encoder.encode_texts(list(map(encoder.spec.build_query_prompt, subjects))))
    return {"model": DEFAULT_MODEL, **pca.to_json()}


if __name__ == "__main__":
    OUTPUT_PATH.write_text(json.dumps(build_reference_pca()), encoding="utf-8")
