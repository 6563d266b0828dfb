from docs.generate import generated_files
from tests.support import ROOT


def test_pyproject_and_the_reference_pages_follow_the_code():
    for path, text in generated_files(ROOT).items():
        assert path.read_text("utf-8") == text, "run `make reference`"
