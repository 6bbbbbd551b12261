"""What the tests of the HTML report share."""

HOSTILE = "</script><img src=x onerror=alert(1)><!-- $report &amp; \u2028\u6f22"
PHONE = {"viewport": {"width": 380, "height": 800}, "has_touch": True, "is_mobile": True}


def point_at(x, row):
    """A position on the timeline's canvas, in a row of its first thread."""
    return {"x": x, "y": 36 + 19 * row}
