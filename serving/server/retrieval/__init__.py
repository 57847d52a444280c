"""Embeddings as OpenAI serves them, reranking as Cohere and Jina do, and vLLM's scores."""
