import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from numgap import InputError
from numgap.pipeline.cache.build_cache import BuildCache, key_of


@pytest.fixture
def folders(tmp_path_factory):
    def make(content=None):
        folder = tmp_path_factory.mktemp("build")
        if content is not None:
            (folder / "model.pte").write_bytes(content)
        return folder

    return make


def test_the_least_recently_used_build_goes_first_and_other_files_stay(tmp_path, folders):
    cache = BuildCache(tmp_path, 2500)
    (tmp_path / "build-notes.zip").write_bytes(bytes(9000))
    keys = [key_of([number]) for number in range(4)]
    for age, key in enumerate(keys[:2]):
        cache.store(key, folders(bytes(1000)))
        os.utime(tmp_path / f"build-{key}.zip", (age, age))
    assert cache.restore(keys[0], folders())
    cache.store(keys[2], folders(bytes(1000)))
    cache.store(keys[3], folders(bytes(5000)))
    assert [cache.restore(key, folders()) for key in keys] == [True, False, True, False]
    assert (tmp_path / "build-notes.zip").exists()


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-30], lambda data: data.replace(b"ab", b"ba")]
)
def test_a_damaged_build_counts_as_missing(tmp_path, folders, damage):
    cache, key = BuildCache(tmp_path, 10**6), key_of([])
    cache.store(key, folders(b"ab" * 500))
    [entry] = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    destination = folders()
    assert not cache.restore(key, destination) and not any(destination.iterdir())


def test_runs_that_share_a_full_cache_get_a_whole_build_or_none(tmp_path, folders):
    contents = [bytes([number]) * 200_000 for number in range(3)]
    jobs = [(n % 3, folders(contents[n % 3]), folders()) for n in range(90)]

    def store_and_restore(job):
        number, source, destination = job
        cache = BuildCache(tmp_path, 450_000)
        cache.store(key_of([number]), source)
        if cache.restore(key_of([number]), destination):
            return (destination / "model.pte").read_bytes() == contents[number]
        return None

    with ThreadPoolExecutor(6) as pool:
        outcomes = set(pool.map(store_and_restore, jobs))
    assert outcomes - {None} == {True}
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 450_000


def test_a_bad_size_is_refused(monkeypatch):
    monkeypatch.setenv("NUMGAP_CACHE_MB", "2GB")
    with pytest.raises(InputError, match="whole number of megabytes"):
        BuildCache.from_environment()
