import pytest

from tests.distributed.harness import all_cases, torchrun


@pytest.fixture(scope="module")
def launches(tmp_path_factory):
    done = {}

    def launch(world):
        if world not in done:
            folder = tmp_path_factory.mktemp(f"ranks{world}")
            done[world] = folder, torchrun("-m", "tests.distributed", ranks=world, cwd=folder).stdout
        return done[world]

    return launch


@pytest.mark.parametrize(
    ("world", "name"), [(world, name) for world, cases in sorted(all_cases().items()) for name in cases]
)
def test_on_real_ranks(launches, world, name):
    folder, output = launches(world)
    files = [folder / f"{name}.{rank}.txt" for rank in range(world)]
    failures = [file.read_text() for file in files if file.exists() and file.read_text() != "ok"]
    assert not failures, failures[0]
    assert all(file.exists() for file in files), output[-3000:]
