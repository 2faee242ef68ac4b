import pytest

from camshaft import Engine, TrainStep
from camshaft.checks import check_resume
from camshaft.handlers import Accumulate
from tests.distributed.harness import as_test
from tests.ecosystem.comparing import assert_equals_the_plain_loop, assert_resumes
from tests.ecosystem.members import MEMBERS

pytestmark = pytest.mark.filterwarnings("error::UserWarning:camshaft")

test_on_real_ranks = as_test(["tests.ecosystem.cases_members"])


@pytest.mark.parametrize("name", MEMBERS)
def test_a_split_batch_a_validation_and_a_resume_are_exact(name):
    def handlers(found):
        return [Accumulate(2)]

    assert_resumes(MEMBERS[name], handlers, assert_equals_the_plain_loop(MEMBERS[name], handlers))


@pytest.mark.parametrize("name", MEMBERS)
def test_check_resume_passes(name):
    def build():
        found = MEMBERS[name]()
        return Engine(TrainStep(found.model, found.new_optimizer(), **found.step)), found.data()

    report = check_resume(build, steps=2)
    assert report.ok, report
