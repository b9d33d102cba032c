"""Image throughput, including decoding, and query latency, each beside the transformers baseline in float32.

With --avx2, both are limited to AVX2. With --fidelity N, nothing is timed: the embeddings of N images of the flickr
collection are compared with the baseline's, by cosine and by MAP.
"""

import argparse
import io
import os
import subprocess
import sys
from functools import partial
from statistics import median

import numpy as np
from PIL import Image
lazy import ir_measures
lazy import transformers

from benchmarks import LONG_QUERY_SUFFIX, describe_cpu, get_data_directory, read_flickr_queries, read_rows, time_call
from benchmarks.input import generate_photo
from es_acg.encoders.base import DEFAULT_MODEL, DEFAULT_SPEC
from es_acg.encoders.hub import configure_hub_client
from es_acg.encoders.pipeline import embed_images
from es_acg.encoders.registry import get_image_encoder, get_text_encoder
from es_acg.linalg import normalize_rows

AVX2_ENVIRONMENT = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
BATCH_SIZE = 8
COLD_START_PROGRAM = """
import time, numpy
start_time = time.perf_counter()
from es_acg.encoders.registry import DEFAULT_MODEL, get_text_encoder
get_text_encoder(DEFAULT_MODEL).encode_queries(["a photo of a dog."])
print(time.perf_counter() - start_time)
"""


class BaselineEncoder:
    """The default model in transformers, called as on its model card."""

    def __init__(self):
        configure_hub_client()
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        revision = DEFAULT_SPEC.revision
        self.model = transformers.AutoModel.from_pretrained(DEFAULT_MODEL, revision=revision).requires_grad_(False)
        self.processor = transformers.AutoProcessor.from_pretrained(DEFAULT_MODEL, revision=revision)

    def embed_files(self, files):
        images = [Image.open(io.BytesIO(file_bytes)).convert("RGB") for file_bytes in files]
        inputs = self.processor(images=images, return_tensors="pt")
        return normalize_rows(self.model.vision_model(**inputs).pooler_output.numpy())

    def encode_queries(self, prompts):
        inputs = self.processor(text=prompts, padding="max_length", truncation=True, return_tensors="pt")
        return normalize_rows(self.model.text_model(inputs.input_ids).pooler_output.numpy())


def embed_files(files):
    """Embed the bytes of `files` as `es-acg index` does, which includes creating thumbnails."""
    results = embed_images(files, get_image_encoder(DEFAULT_MODEL), has_image=bool, read_image=bytes)
    return np.array([features.vector for _, features in results])


def format_cosines(vectors, baseline_vectors):
    cosines = np.vecdot(vectors, baseline_vectors)
    return f"mean cosine {cosines.mean():.4f}, minimum {cosines.min():.4f}"


def compare_speed(label, encode, baseline_encode, batches, repeat_count):
    """Print the median time per input of both functions. They alternate, so that a drift in speed affects both."""
    encode(batches[0])
    baseline_encode(batches[0][:1])
    durations, baseline_durations, vectors, baseline_vectors = [], [], [], []
    for batch in batches:
        rows, seconds = time_call(partial(encode, batch * repeat_count))
        durations.append(seconds / len(rows))
        vectors.extend(rows[: len(batch)])
        rows, seconds = time_call(partial(baseline_encode, batch))
        baseline_durations.append(seconds / len(rows))
        baseline_vectors.extend(rows)
    seconds, baseline_seconds = median(durations), median(baseline_durations)
    print(
        f"{label:<22} {seconds * 1000:6.1f} ms ({1 / seconds:4.1f}/s)   baseline {baseline_seconds * 1000:6.1f} ms   "
        f"{baseline_seconds / seconds:4.1f}x   {format_cosines(vectors, baseline_vectors)}"
    )


def read_flickr_files(image_count):
    """Return the bytes of the first `image_count` images, by document id."""
    rows = read_rows("flickr/images.jsonl")[:image_count]
    return {row["id"]: (get_data_directory() / "flickr" / row["image"]).read_bytes() for row in rows}


def measure_speed(round_count):
    baseline = BaselineEncoder()
    small_files = list(read_flickr_files(round_count * BATCH_SIZE).values())
    small_batches = [small_files[offset::round_count] for offset in range(round_count)]
    compare_speed("128-pixel JPEGs", embed_files, baseline.embed_files, small_batches, 6)
    large_files = [generate_photo((4032, 3024), seed) for seed in range(BATCH_SIZE)]
    compare_speed("12-megapixel JPEGs", embed_files, baseline.embed_files, [large_files] * (round_count // 2), 4)
    for label, suffix in (("A short query", ""), ("A long query", LONG_QUERY_SUFFIX)):
        batches = [[DEFAULT_SPEC.build_query_prompt(query + suffix)] for query in read_flickr_queries().values()]
        compare_speed(label, get_text_encoder(DEFAULT_MODEL).encode_queries, baseline.encode_queries, batches, 4)
    command = [sys.executable, "-c", COLD_START_PROGRAM]
    print(f"A new process's first query: {median(float(subprocess.check_output(command)) for _ in range(3)):.2f} s")


def measure_fidelity(image_count):
    files = read_flickr_files(image_count)
    queries = read_flickr_queries()
    prompts = [DEFAULT_SPEC.build_query_prompt(query) for query in queries.values()]
    image_vectors = embed_files(files.values())
    query_vectors = get_text_encoder(DEFAULT_MODEL).encode_queries(prompts)
    baseline_image_vectors = normalize_rows(
        np.load(get_data_directory() / "flickr/vectors.npy")[:image_count].astype(np.float32)
    )
    baseline_query_vectors = BaselineEncoder().encode_queries(prompts)
    print(f"{len(files):,} images: {format_cosines(image_vectors, baseline_image_vectors)}")
    print(f"Queries: {format_cosines(query_vectors, baseline_query_vectors)}")

    qrels = [
        qrel
        for qrel in ir_measures.read_trec_qrels(str(get_data_directory() / "flickr/qrels.txt"))
        if qrel.doc_id in files
    ]
    query_indices = {query_id: index for index, query_id in enumerate(queries)}
    image_indices = {document_id: index for index, document_id in enumerate(files)}
    for label, scores in (
        ("es-acg", query_vectors @ image_vectors.T),
        ("baseline", baseline_query_vectors @ baseline_image_vectors.T),
    ):
        run = []
        for qrel in qrels:
            score = float(scores[query_indices[qrel.query_id], image_indices[qrel.doc_id]])
            run.append(ir_measures.ScoredDoc(qrel.query_id, qrel.doc_id, score))
        print(f"MAP of the text hits by cosine, {label}: {ir_measures.AP.calc_aggregate(qrels, run):.4f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--avx2", action="store_true")
    parser.add_argument("--fidelity", type=int, metavar="N")
    parser.add_argument("--rounds", type=int, default=4)
    arguments = parser.parse_args()
    if arguments.avx2:
        os.environ.update(AVX2_ENVIRONMENT)  # OpenVINO and PyTorch read these on import, which has not happened yet.
    print(describe_cpu() + ("; both limited to AVX2" if arguments.avx2 else ""))
    if arguments.fidelity:
        measure_fidelity(arguments.fidelity)
    else:
        measure_speed(arguments.rounds)


if __name__ == "__main__":
    main()
