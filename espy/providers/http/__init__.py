"""The connections under the SDKs, and the reading of streamed responses."""
