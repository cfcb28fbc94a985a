"""From the images in a request to the embeddings that its prompt takes."""
