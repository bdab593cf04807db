"""Records a job: `record`, and the separate process that writes the traces."""
