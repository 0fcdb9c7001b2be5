"""The values of events, by Kafka Connect's and Debezium's types."""
