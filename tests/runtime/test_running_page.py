import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "running.md"


def test_the_examples_run_in_order(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)  # spares a GPU's compilations
    names = {}
    for example in re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL):
        exec(example, names)
    assert names["exe"].scope["@step"] == 6
