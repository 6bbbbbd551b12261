from profd.agent._shared import reasons
from tests.support.site import ROOT


def test_the_manual_lists_every_reason_code():
    section = (ROOT / "docs/troubleshooting.md").read_text().partition("## Reason codes")[2]
    codes = [value for name, value in vars(reasons).items() if name.isupper()]
    assert codes and [code for code in codes if f"`{code}`" not in section] == []
