import pytest

from es_acg.utils.filesystem import create_atomic, open_atomic


def test_open_atomic_keeps_the_old_file_if_the_block_fails(tmp_path):
    path = tmp_path / "vectors.npy"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), open_atomic(path) as stream:
        stream.write(b"new")
        raise KeyboardInterrupt
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {"vectors.npy": b"old"}


def test_create_atomic_discards_what_a_killed_process_left(tmp_path):
    abandoned = create_atomic(tmp_path / "model")
    (abandoned.__enter__() / "stale").mkdir(parents=True)
    with create_atomic(tmp_path / "model") as directory:
        (directory / "weights").mkdir(parents=True)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["model", "weights"]
