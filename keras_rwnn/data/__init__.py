"""Reading, splitting, batching and augmenting images."""
