"""The workflow builders."""
