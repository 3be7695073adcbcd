"""A loaded target, for tests of the runner."""

from eaglekit.recipe.options import Options
from eaglekit.runner.session import open_session
from eaglekit.runner.settings import Settings
from eaglekit.spec.target import open_target
from tests.support.zoo import CPU


def session_of(target, placement=CPU):
    return open_session(open_target(target), Settings(), placement=placement, options=Options())
