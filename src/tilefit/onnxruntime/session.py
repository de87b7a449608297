"""`InferenceSession`, which checks its arguments and tells of the model as ONNX Runtime does."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct

from tilefit.api import TensorInfo
from tilefit.errors import Error, InternalError
from tilefit.ir.description import Declared
from tilefit.onnxruntime.binding import IOBinding
from tilefit.onnxruntime.exceptions import Fail, InvalidArgument, NoSuchFile
from tilefit.onnxruntime.modules import Modules
from tilefit.onnxruntime.options import RunOptions, SessionOptions
from tilefit.onnxruntime.providers import Providers, choose, device_of
from tilefit.onnxruntime.values import OrtValue, as_value, type_name
from tilefit.wording import quote, some_of

_NO_VERSION = 2**63 - 1


class NodeArg(Struct, eq=False):
    name: str
    type: str
    shape: list[int | str | None]


class ModelMetadata(Struct, eq=False):
    custom_metadata_map: dict[str, str]
    producer_name: str
    domain: str
    version: int
    description: str
    graph_name: str
    graph_description: str


def _node_arg(
    declared: Declared, extents: Mapping[str, int], found: TensorInfo | None = None
) -> NodeArg:
    """A number that the compiler has found wins over a name, and any name over none."""
    shape = [extents.get(n, n) if isinstance(n, str) else n for n in declared.extents or ()]
    if found is None:
        return NodeArg(declared.name, declared.type, shape)
    if declared.extents is None:
        shape = [None] * len(found.shape)
    if len(shape) == len(found.shape):
        pairs = zip(shape, found.shape, strict=True)
        shape = [new if isinstance(new, int) or old is None else old for old, new in pairs]
    return NodeArg(declared.name, declared.type or type_name(found.dtype.name), shape)


def _suits(wanted: NodeArg, value: Any) -> bool:
    if not wanted.type.startswith("tensor"):
        return True
    with suppress(ValueError):
        array = np.asarray(value)
        pairs = zip(wanted.shape, array.shape, strict=bool(wanted.shape))
        fits = all(extent == size for extent, size in pairs if isinstance(extent, int))
        return fits and (isinstance(value, list) or type_name(array.dtype.name) == wanted.type)
    return False


def _unknown(kind: str, name: object, known: Mapping[str, object]) -> InvalidArgument:
    listed = some_of(list(map(quote, known)), 8) if known else "none"
    return InvalidArgument(f"{kind} {quote(name)} is unknown; the {kind}s are {listed}")


class InferenceSession:
    """Several threads may run it at once."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        **_: Any,  # ONNX Runtime ignores them too, but for those that steer its own optimiser
    ) -> None:
        self._model_path: str | None = None  # packages read these two
        self._model_bytes: bytes | None = None
        if isinstance(path_or_bytes, bytes):
            self._source: Path | bytes = path_or_bytes
            self._model_bytes = path_or_bytes
        else:
            self._model_path = os.fsdecode(path_or_bytes)
            self._source = Path(self._model_path).absolute()
            if not os.path.exists(self._model_path):
                raise NoSuchFile(f"{self._model_path}: No such file or directory")
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError("`sess_options` must be tilefit.onnxruntime's SessionOptions")
        self._sess_options = sess_options or SessionOptions()
        self._sess_options._check()
        self.set_providers(providers, provider_options)

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
    ) -> None:
        chosen, options = choose(providers, provider_options), self._sess_options
        threads, extents = max(options.intra_op_num_threads, 0) or None, options._extents
        modules = Modules(self._source, device_of(chosen), threads, extents)
        self._modules, self._chosen, model = modules, chosen, modules.description
        found = modules.usual.results if modules.usual else [None] * len(model.results)
        self._inputs = [_node_arg(x, extents) for x in model.inputs]
        self._overridable = [_node_arg(x, extents) for x in model.overridable]
        self._outputs = list(map(_node_arg, model.results, [extents] * len(found), found))
        self._takes = {x.name: x for x in (*self._inputs, *self._overridable)}
        self._needs = {x.name for x in self._inputs if not x.type.startswith("optional")}
        self._gives = {x.name: number for number, x in enumerate(self._outputs)}

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        feed = {name: value for name, value in input_feed.items() if value is not None}
        if not self._needs <= feed.keys():
            missing = [x.name for x in self._inputs if x.name in self._needs - feed.keys()]
            raise ValueError(f"the feed lacks {some_of(list(map(quote, missing)), 8)}")
        if not feed.keys() <= self._takes.keys():
            raise _unknown("input", next(x for x in feed if x not in self._takes), self._takes)
        if isinstance(output_names, str):
            raise TypeError("`output_names` must be a list of names, or None")
        try:
            wanted = [self._gives[name] for name in output_names or ()]
        except KeyError as error:
            raise _unknown("output", error.args[0], self._gives) from None
        if run_options and run_options.terminate:
            raise Fail("the run's `terminate` option is set")
        try:
            outputs = self._modules.run(feed)
        except Error as error:
            if isinstance(error, InternalError | InvalidArgument):
                raise
            given = (x for x in input_feed.items() if x[1] is not None)
            suit = all(_suits(self._takes[name], value) for name, value in given)
            raise (Fail if suit else InvalidArgument)(*error.args) from None
        return [outputs[number] for number in wanted] if wanted else outputs

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(as_value, self.run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """The callback gets the outputs, `user_data`, and an error's text or else an empty one."""

        def work(feed: Mapping[str, Any]) -> None:
            try:
                outputs, problem = self.run(output_names, feed, run_options), ""
            except Exception as error:
                outputs, problem = [], str(error)
            callback(outputs, user_data, problem)

        threading.Thread(target=work, args=[dict(input_feed)]).start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        if iobinding._session is not self:
            raise ValueError("the IOBinding belongs to another session")
        iobinding._run(run_options)

    def get_inputs(self) -> list[NodeArg]:
        return self._inputs

    def get_outputs(self) -> list[NodeArg]:
        return self._outputs

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._overridable

    def get_modelmeta(self) -> ModelMetadata:
        x = self._modules.description
        version = _NO_VERSION if x.version is None else x.version
        texts = x.about, x.graph_name, x.about_graph
        return ModelMetadata(dict(x.metadata), x.producer, x.domain, version, *texts)

    def get_providers(self) -> list[str]:
        return list(self._chosen)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: dict(options) for name, options in self._chosen.items()}

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def end_profiling(self) -> str:
        """The name of no file, since profiling is never on."""
        return ""

    def disable_fallback(self) -> None:
        """A session never changes its provider."""

    enable_fallback = disable_fallback
