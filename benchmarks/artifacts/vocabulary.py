"""Builds the packaged embeddings of the built-in vocabulary, so that a first run does not have to encode it."""

import numpy as np

from es_acg.encoders.registry import DEFAULT_MODEL, get_text_encoder
from es_acg.jobs.annotate.vocabulary import BUILT_IN_EMBEDDINGS_FILE, encode_word, read_built_in_vocabulary

if __name__ == "__main__":
    encoder = get_text_encoder(DEFAULT_MODEL)
    vectors = [encode_word(word.casefold(), encoder) for word in read_built_in_vocabulary()]
    np.savez_compressed(str(BUILT_IN_EMBEDDINGS_FILE), codes=vectors)
