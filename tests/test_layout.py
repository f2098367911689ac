import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


@pytest.mark.parametrize(
    ("package", "banned"),
    [
        ("tools/smalltargets", {"gidnet", "ultralytics_aclc", "torchvision", "ultralytics"}),
        ("gidnet", {"ultralytics_aclc", "ultralytics", "lightning", "pytorch_lightning"}),
        ("ultralytics_aclc", {"gidnet"}),
    ],
)
def test_imports_point_one_way(package, banned):
    nodes = [node for path in (ROOT / package).rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))]
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
    assert modules
    assert not banned & {module.partition(".")[0] for module in modules}


def test_the_core_loads_no_torch_until_a_torch_module_is_used():
    modules = ["cli", "distributed", "tracking.tracker", *(f"runtimes.{name}" for name in ("cache", "selection"))]
    code = "".join(f"import smalltargets.{module}\n" for module in modules)
    subprocess.run([sys.executable, "-c", code + "import sys; assert 'torch' not in sys.modules"], check=True)


def test_links_in_the_docs_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text(encoding="utf-8")):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"
