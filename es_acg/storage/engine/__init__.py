"""Storage on Elasticsearch and OpenSearch."""
