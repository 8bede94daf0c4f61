"""The probe, the self-test and the report."""
