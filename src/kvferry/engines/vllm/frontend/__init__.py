"""What runs in vLLM's API server: requests' journals, stored responses, and adapter loads."""
