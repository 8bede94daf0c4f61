"""The probe, doctor, and check's summary."""
