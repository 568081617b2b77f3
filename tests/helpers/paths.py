"""Where the repository's files are."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
EXAMPLES, TESTS = ROOT / "examples", ROOT / "tests"
FIXTURES, PROGRAMS = TESTS / "fixtures", TESTS / "programs"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
