"""All that is said to PostgreSQL. Only this folder imports its driver."""
