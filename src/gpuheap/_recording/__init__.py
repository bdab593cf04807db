"""Recording a job: `record`, and the separate process that writes its traces."""
