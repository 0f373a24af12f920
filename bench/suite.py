"""All 24 reference workloads."""

import field_workloads
import workloads

WORKLOADS = workloads.WORKLOADS | field_workloads.WORKLOADS
