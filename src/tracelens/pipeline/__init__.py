"""Load the inputs, run the trials, apply the gate and write the reports. Every front end goes through a `Job`."""
