"""Moving shards between groups while writes go on."""
