"""The released names of what is in `draftgate.messages.steering`."""

from draftgate.messages import steering

Plan, Report = steering.Directive, steering.Readout
PLAN_VARIABLE, UTILITY = steering.DIRECTIVE_VARIABLE, steering.UTILITY
