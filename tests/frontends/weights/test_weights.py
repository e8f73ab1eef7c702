import json
import struct

import pytest
import torch
from safetensors.torch import save_file

import fuser
from fuser.errors import FuserError
from fuser.frontends.weights import Archive, LazyWeights, archive_beside, inside
from fuser.frontends.weights.blob import BlobFile, unpack_bits
from fuser.ir import ops
from fuser.ir.graph import Graph
from fuser.ir.reference import evaluate

SKIP, SPLAT, DATA, EXTERNAL = range(4)
WEIGHTED = """
util.global private @w = #stream.parameter.named<"model"::"w"> : tensor<2xf32>
func.func @main(%x: tensor<?x2xf32>) -> tensor<?xf32> {
  %w = util.global.load @w : tensor<2xf32>
  %y = stablehlo.dot %x, %w : (tensor<?x2xf32>, tensor<2xf32>) -> tensor<?xf32>
  return %y : tensor<?xf32>
}
"""


def irpa(entries, following=False):
    """An archive of `(name, kind, payload, metadata)` entries."""
    table = texts = storage = b""

    def text(content):
        nonlocal texts
        texts += content
        return struct.pack("<QQ", len(texts) - len(content), len(content))

    for name, kind, payload, metadata in entries:
        if kind == SPLAT:
            body = struct.pack("<Q16sB", payload[0], payload[1], len(payload[1]))
        elif kind == EXTERNAL:
            body = text(payload[0].encode()) + struct.pack("<QQ", *payload[1:])
        else:
            body = struct.pack("<QQ", len(storage), len(payload))
            storage += payload
        entry = struct.pack("<QIQ", 60 + len(body), kind, 0)
        entry += text(name.encode()) + text(metadata) + bytes(8) + body
        table += entry + bytes(-len(entry) % 16)
    segments, at = [], 96
    for segment in (table, texts, storage):
        segments += [at, len(segment)]
        at += len(segment)
    fields = (b"IRPA", 0, 0, 88, at * following, 0, len(entries), *segments)
    return struct.pack("<4sHH10Q8x", *fields) + table + texts + storage


def raw(values):
    return torch.tensor(values).numpy().tobytes()


def weights_of(path, random=False, **shapes):
    nodes = [ops.weight(name, shape, torch.float32) for name, shape in shapes.items()]
    return LazyWeights(Graph([], nodes), Archive(path), random=random)


def test_safetensors(tmp_path):
    stored = torch.randn(3, 5)
    save_file({"a": stored, "unused": torch.ones(1)}, tmp_path / "weights.safetensors")
    weights = weights_of(archive_beside(tmp_path / "model.mlir"), a=(3, 5))
    assert list(weights) == ["a"] and torch.equal(weights["a"], stored)


def test_shards_by_index_or_folder(tmp_path):
    a, b = torch.randn(2, 3)
    save_file({"a": a}, tmp_path / "1.safetensors")
    save_file({"b": b}, tmp_path / "2.safetensors")
    assert torch.equal(weights_of(tmp_path, a=(3,), b=(3,))["b"], b)
    save_file({"a": -a}, tmp_path / "variant.safetensors")
    with pytest.raises(FuserError, match=r"in both .*1.safetensors and .*variant"):
        weights_of(tmp_path, a=(3,))["a"]
    index, names = (
        tmp_path / "m.safetensors.index.json",
        {"a": "1.safetensors", "b": "2.safetensors"},
    )
    index.write_text("\r\n" + json.dumps({"weight_map": names}), encoding="utf-8-sig")
    for path in (index, tmp_path, archive_beside(tmp_path / "m.mlir")):
        torch.testing.assert_close(dict(weights_of(path, a=(3,), b=(3,))), {"a": a, "b": b})
    for name, complaint in (("../1.safetensors", "leads out"), ("3.safetensors", "3.safetensors")):
        index.write_text(json.dumps({"weight_map": {"a": name}}))
        with pytest.raises(FuserError, match=complaint):
            weights_of(index, random=True, a=(3,))["a"]


def test_shards_may_be_links_into_the_folder_that_their_index_links_into(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshot").mkdir()
    save_file({"a": torch.ones(3)}, blobs / "1")
    (blobs / "2").write_text(json.dumps({"weight_map": {"a": "1.safetensors"}}))
    (snapshot / "1.safetensors").symlink_to("../blobs/1")
    (snapshot / "model.safetensors.index.json").symlink_to("../blobs/2")
    assert weights_of(snapshot, a=(3,))["a"].tolist() == [1, 1, 1]


@pytest.mark.parametrize("kind", ["safetensors", "irpa", "build"])
@pytest.mark.parametrize("after", [b"", bytes(4096), None])
def test_once_loaded_the_file_does_not_matter_at_any_size(tmp_path, kind, after):
    (program := tmp_path / "m.mlir").write_text(WEIGHTED)
    path, x = tmp_path / "m.safetensors", torch.ones(1, 2)
    save_file({"w": torch.tensor([1.0, 2.0])}, path)
    if kind == "irpa":
        path.write_bytes(irpa([("w", DATA, raw([1.0, 2.0]), b"")]))
    fast = fuser.compile(program, (x,))
    if kind == "build":
        fast(torch.ones(3, 2))
        fast.save(path := tmp_path / "m.fuser")
        fast = fuser.load(path)
    path.unlink() if after is None else path.write_bytes(after)
    assert (fast(x).tolist(), fast(torch.ones(3, 2)).tolist()) == ([3], [3, 3, 3])


def test_a_weight_that_the_first_size_does_not_use_is_read_too(tmp_path):
    (tmp_path / "m.mlir").write_text("""
    util.global private @w = #stream.parameter.named<"model"::"w"> : tensor<2xf32>
    func.func @main(%x: tensor<?x2xf32>) -> tensor<?xf32> {
      %rows = stablehlo.get_dimension_size %x, dim = 0 : (tensor<?x2xf32>) -> tensor<i32>
      %one = stablehlo.constant dense<1> : tensor<i32>
      %single = stablehlo.compare EQ, %rows, %one : (tensor<i32>, tensor<i32>) -> tensor<i1>
      %v = "stablehlo.if"(%single) ({
        %c = flow.tensor.constant #flow.parameter.named<"model"::"c"> : tensor<2xf32>
        stablehlo.return %c : tensor<2xf32>
      }, {
        %w = util.global.load @w : tensor<2xf32>
        stablehlo.return %w : tensor<2xf32>
      }) : (tensor<i1>) -> tensor<2xf32>
      %y = stablehlo.dot %x, %v : (tensor<?x2xf32>, tensor<2xf32>) -> tensor<?xf32>
      return %y : tensor<?xf32>
    }""")
    save_file({"w": torch.tensor([1.0, 2.0]), "c": torch.ones(2)}, tmp_path / "m.safetensors")
    fast = fuser.compile(tmp_path / "m.mlir", (torch.ones(1, 2),))
    (tmp_path / "m.safetensors").write_bytes(b"")
    assert fast(torch.ones(2, 2)).tolist() == [3, 3]


def test_explain_reads_no_weights_and_sizes_share_one_copy(tmp_path):
    (tmp_path / "m.mlir").write_text(WEIGHTED)
    save_file({"w": torch.ones(2)}, tmp_path / "m.safetensors")
    program = fuser.read(tmp_path / "m.mlir")
    fuser.explain(program, (torch.ones(1, 2),))
    assert not program.loaded
    first, second = (program.capture([torch.ones(n, 2)]).weights["w"] for n in (1, 3))
    assert first is second and first.data_ptr() % 16 == 0


def test_a_file_that_changes_between_two_reads_is_refused(tmp_path):
    save_file({"a": torch.ones(2), "b": torch.ones(2)}, tmp_path / "w")
    archive = Archive(tmp_path / "w")
    archive(ops.weight("a", (2,), torch.float32))
    (tmp_path / "w").write_bytes(bytes(4096))
    with pytest.raises(FuserError, match="overwritten while in use"):
        archive(ops.weight("b", (2,), torch.float32))


def test_irpa_entries_of_every_kind_across_chained_headers(tmp_path):
    (tmp_path / "side.bin").write_bytes(raw([0.0, 5.0, 6.0]))
    first = [("a", SKIP, raw([9.0]), b""), ("b", SPLAT, (12, raw([7.0])), b"")]
    second = [("a", DATA, raw([1.0, 2.0]), b""), ("c", EXTERNAL, ("side.bin", 4, 8), b"")]
    (tmp_path / "w").write_bytes(irpa(first, following=True) + irpa(second))
    weights = weights_of(tmp_path / "w", a=(2,), b=(3,), c=(1, 2))
    assert [value.tolist() for value in weights.values()] == [[1, 2], [7, 7, 7], [[5, 6]]]


def test_every_fault_is_named_at_the_first_read(tmp_path):
    description = b"PYTORCH:" + json.dumps({"dtype": "float32", "shape": [1, 2]}).encode()
    entries = [
        ("short", DATA, raw([1.0]), b""),
        ("turned", DATA, raw([1.0, 2.0]), description),
        ("outside", EXTERNAL, ("../side.bin", 0, 4), b""),
    ]
    (tmp_path / "w").write_bytes(irpa(entries))
    weights = weights_of(tmp_path / "w", short=(2,), turned=(2, 1), outside=(1,), absent=(1,))
    assert len(weights) == 4 and "absent" in weights
    with pytest.raises(FuserError) as raised:
        weights["short"]
    for fault in (
        "'short': its data has 4 bytes",
        "'turned': it is stored as float32[1, 2]",
        "'outside': the weight path '../side.bin' leads out",
        "'absent': missing",
    ):
        assert fault in str(raised.value)


def test_a_wrong_shape_is_not_made_up(tmp_path):
    save_file({"a": torch.ones(3, 5)}, tmp_path / "w")
    with pytest.raises(FuserError, match=r"stored as float32\[3, 5\].*needs float32\[5, 3\]"):
        weights_of(tmp_path / "w", random=True, a=(5, 3))["a"]


@pytest.mark.parametrize("kind", ["irpa", "safetensors"])
def test_a_cut_file_is_refused(tmp_path, kind):
    path = tmp_path / "w"
    save_file({"a": torch.ones(2)}, path)
    whole = irpa([("a", DATA, raw([1.0, 2.0]), b"")]) if kind == "irpa" else path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(FuserError):
            weights_of(path, a=(2,))["a"]


def test_a_path_cannot_leave_its_folder(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "link").symlink_to(tmp_path)
    assert inside(folder, "weights/../weight.bin") == folder.resolve() / "weight.bin"
    for relative in ("../weight.bin", str(tmp_path / "weight.bin"), "link/weight.bin", "a\0"):
        with pytest.raises(FuserError):
            inside(folder, relative)


def test_seeded_weights_repeat_and_keep_a_deep_fp16_model_finite():
    x = y = ops.argument("x", (4, 256), torch.float16)
    for layer in range(40):
        y = ops.matmul(y, ops.transpose(ops.weight(f"w{layer}", (256, 256), torch.float16)))
        y = ops.mul(y, ops.apply("rsqrt", ops.weight(f"var{layer}", (256,), torch.float16)))
        y = ops.mul(y, ops.weight(f"gain{layer}", (256,), torch.float16))
    graph = Graph([x], [y])
    first, second = (LazyWeights(graph, Archive(None), random=True) for _ in range(2))
    assert torch.equal(first["w0"], second["w0"]) and not torch.equal(first["w0"], first["w1"])
    (result,) = evaluate(graph, [torch.randn(4, 256).half()], first)
    assert result.isfinite().all() and result.any()


@pytest.mark.parametrize("bits", [1, 2, 3, 4, 6, 8])
def test_bits_are_packed_lowest_first(bits):
    values = torch.randint(1 << bits, (3, 5))
    number = sum(value << bits * at for at, value in enumerate(values.flatten().tolist()))
    data = torch.tensor(list(number.to_bytes(-(-15 * bits // 8), "little")), dtype=torch.uint8)
    assert unpack_bits(data, bits, (3, 5), torch.uint8).tolist() == values.tolist()


def test_blob_records(tmp_path):
    header = struct.pack("<II56x", 1, 2) + struct.pack("<IIQQ40x", 0xDEADBEEF, 8, 2, 128)
    (tmp_path / "w").write_bytes(header + bytes([0x7F, 0x08]))
    blob = BlobFile(tmp_path / "w")
    assert blob.read(64, "int4", (3,), torch.int8).tolist() == [-1, 7, -8]
    with pytest.raises(FuserError, match="stored as int4"):
        blob.read(64, "fp16", (1,), torch.float16)
    with pytest.raises(FuserError, match="has 2 bytes"):
        blob.read(64, "int4", (5,), torch.int8)
    with pytest.raises(FuserError, match="no tensor at offset 8"):
        blob.read(8, "int4", (3,), torch.int8)


def test_an_archive_written_by_iree(shared):
    archive = Archive(archive_beside(shared / "corpus/torch/toy_clip/f32.mlir"))
    name = "text_model.embeddings.token_embedding.weight"
    assert archive(ops.weight(name, (11, 65), torch.float32)).isfinite().all()
