"""PostgreSQL as a source: a copy of each table, and then its changes by logical replication."""
