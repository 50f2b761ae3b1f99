"""What the families of embedders and rerankers are made of."""
