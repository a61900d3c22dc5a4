"""Episode sampling, push calibration and the unperturbed tests."""
