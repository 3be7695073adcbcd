"""A loaded target, for tests of the runner."""

from eaglekit.drafters.spec.target import open_target
from eaglekit.options import Options
from eaglekit.target.session import open_session
from eaglekit.trace.identity import Settings
from tests.support.zoo import CPU


def session_of(target, placement=CPU):
    return open_session(open_target(target), Settings(), placement=placement, options=Options())
