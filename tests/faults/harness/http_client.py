"""An HTTP client that never retries, so that each request is exactly one attempt in the history."""

import base64
import http.client
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from .system import Address

CONNECTION_ERRORS = (OSError, http.client.HTTPException)


class StatusError(Exception):
    def __init__(self, status: int, text: str) -> None:
        super().__init__(f"{status}: {text[:300]}")
        self.status = status


@dataclass
class Response:
    status: int
    text: str

    def parse_json(self) -> Any:
        if self.status >= 300:
            raise StatusError(self.status, self.text)
        return json.loads(self.text) if self.text else None


def build_basic_auth_headers(user: str, password: str) -> dict[str, str]:
    return {"Authorization": "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()}


def build_bearer_headers(token: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {token}"}


def build_queue_path(queue: str, app: str = "default") -> str:
    return f"/v1/apps/{app}/queues/{queue}"


class HttpClient:
    def __init__(self, address: Address, headers: Mapping[str, str] | None = None, timeout: float = 30) -> None:
        self.connection = http.client.HTTPConnection(*address, timeout=timeout)
        self.headers = dict(headers or {})

    def send_request(self, method: str, path: str, body: object = None) -> Response:
        """Encodes `body` as JSON, unless it is bytes or an iterator of bytes."""
        payload = body if body is None or isinstance(body, bytes | Iterator) else json.dumps(body).encode()
        try:
            self.connection.request(method, path, payload, self.headers)
            http_response = self.connection.getresponse()
            return Response(http_response.status, http_response.read().decode(errors="replace"))
        except CONNECTION_ERRORS:
            self.close()
            raise

    def request_json(self, method: str, path: str, body: object = None) -> Any:
        return self.send_request(method, path, body).parse_json()

    def send_batch(self, path: str, body: object, results_field: str) -> Any:
        """Returns the result of each item. A batch in which every item fails has them too, under an error status."""
        response = self.send_request("POST", path, body)
        document = json.loads(response.text) if f'"{results_field}":[' in response.text else response.parse_json()
        return document[results_field]

    def close(self) -> None:
        self.connection.close()
