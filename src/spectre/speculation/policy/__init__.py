"""What to ask for, wait for and verify, and the estimates that decide it."""

from spectre.settings import PolicyName
from spectre.speculation.policy import auto, fixed
from spectre.speculation.policy.plan import Policy

POLICIES: dict[PolicyName, Policy] = {
    "off": fixed.off,
    "ordinary": fixed.ordinary,
    "parallel": fixed.parallel,
    "hybrid": fixed.hybrid,
    "auto": auto.auto,
}
