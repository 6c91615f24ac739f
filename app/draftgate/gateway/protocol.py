"""uvicorn's HTTP protocol, with the limits on a request's head that it lacks."""

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from draftgate.config.schema import Server


def bounded_protocol(settings: Server) -> type[HttpToolsProtocol]:
    class Bounded(HttpToolsProtocol):
        _head_bytes: int | None = None

        def on_message_begin(self) -> None:
            self._head_bytes = 0
            super().on_message_begin()

        def on_headers_complete(self) -> None:
            self._head_bytes = None
            if len(self.headers) > settings.h11_max_header_count:
                raise ValueError("too many headers")  # The parser's caller answers 400.
            super().on_headers_complete()

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            if self._head_bytes is not None and not self.transport.is_closing():
                self._head_bytes += len(data)
                if self._head_bytes > settings.h11_max_incomplete_event_size:
                    self.send_400_response("The headers exceed h11_max_incomplete_event_size.")

    return Bounded
