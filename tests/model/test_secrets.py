"""What is masked, and what is left alone."""

import json
import time
from random import Random

import pytest

from profd.agent._process.identity import join_command
from profd.model import Invalid, Process, wire
from profd.model._secrets import JsonMasker, mask, mask_json
from profd.v1 import capture_pb2
from tests.support.planted import issued, noise

DASHES = "-" * 5
ANY_VALUE = [
    "train.py --hf-token=@@ --lr 3e-4",
    "train.py --token @@ data",
    "train.py --wandb_api_key @@ --tokenizer bert-base",
    "train.py --db-pass @@",
    "train.py +db.password=@@ model=gpt2",
    "train.py db.pass=@@",
    "fit --data.init_args.password @@ --trainer.max_epochs 3",
    "env PGPASSWORD=@@ AWS_SECRET_ACCESS_KEY=@@ python",
    "db=postgres://bob:@@" + "@db:5432/x",
    "redis://:@@" + "@cache",
    "401 for https://hub.example/api?page=2&token=@@&rev=main",
    "Server=db;Pwd=@@;Database=runs",
    "curl -u bob:@@ https://hub.example",
    "curl -H 'Authorization: Bearer @@' -v",
    "Command '['fetch', '--password', '@@']' returned 1",
    "{'user': 'bob', 'clientSecret': '@@'}",
    'body {\\"api_key\\": \\"@@\\"}',
    'password = "@@"  # for now',
    'API_KEY: str = b"@@"',
    'api_key = (\n    "@@"\n)',
    'os.environ["HF_TOKEN"] = "@@"',
    'os.environ.setdefault("WANDB_API_KEY", "@@")',
    'get(url, auth=("bob", "@@"))',
    "connect(password='@@', port=5432)",
    "password: @@",
]
RANDOM_VALUE = [
    'upload(key="@@")',
    "https://store.example/blob?sv=2024&sig=@@",
    "https://bucket.example/x?X-Amz-Signature=@@&X-Amz-Expires=60",
    "git clone https://@@" + "@git.example/repo",
    "wandb login @@",
    "Invalid token @@ for this repository",
    "Cookie: @@\n",
    "self.sessions['@@']",
    "`cache['@@']` grows",
    'Client("eu-west-1", "@@")',
    "OPENAI_API_KEY_STAGING=@@",
    "https://hooks.slack.com/services/@@",
]
COMMIT, UUID = "37b5ab7e0c1d4f2a9b8c7d6e5f4a3b2c1d0e9f8a", "550e8400-e29b-41d4-a716-446655440000"
ORDINARY = [
    "train.py --lr 3e-4 --tokenizer bert-base --max-tokens 512 --pad-token-id 0 --key-dim 64",
    "--sort-key loss --eos-token <|endoftext|> --pad_token [PAD] --mask-token placeholder",
    "--use-auth-token --fp16 --hf-token true --forward-pass 2 --tokens-per-batch 4000000000",
    "--token-file /run/secrets/hf --credentials ~/keys/gcp.json --password $DB_PASSWORD",
    f"--revision {COMMIT} --cache-key {COMMIT} --run-id {UUID} --session-id {UUID}",
    f"--resume /ckpt/01HZX3K9QW8R7T6Y5V4B3N2M1A/{COMMIT}/step=1000-loss=0.31.ckpt",
    "--init tcp://node1:29500 --data s3://bucket/a@b --image docker://ubuntu:latest",
    "http://hub.example:8080/models/org@main git@git.example:org/repo.git",
    "token = tokens[i]",
    "key = self.k_proj(x)",
    "next_token = logits.argmax(-1)",
    "def login(user, password: str, token: str | None = None):",
    "login(password=password, api_key=args.api_key, token=os.environ['HF_TOKEN'])",
    "password = getpass()",
    'url = f"{base}?token={token}"',
    'url = base + "?token=" + token + "&page=2"',
    'targets = ["query", "key", "value"]',
    "sorted(rows, key=lambda row: row.loss)",
    'log(key="encoder.layer12.attention_scores")',
    f"self.cache['{COMMIT}']['{UUID}']['ResNet50Backbone']['wikitext103raw']",
    "KeyError: 'Qwen2VLForConditionalGeneration'",
    "FileNotFoundError: 'runs/01HZX3K9QW8R7T6Y5V4B3N2M1A/best'",
    "TypeError: 'Seq2SeqLMOutput' has no 'Float8E4M3FN'",
    "decode token=1532",
    "aten::_scaled_dot_product_flash_attention",
    "void at::native::sortKeyValueInplace<key::Less, 4>(at::Token::Id, {lambda(float)#1})",
    "undefined symbol: '_ZN2at6native18elementwise_kernelILi128ELi2EEvT0_'",
    "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64_warpgroupsize1x1x1",
    "hf_hub_download (/venv/huggingface_hub/file_download.py:862) task-sk-learn-baseline-0001",
]


@pytest.mark.parametrize("text", ANY_VALUE)
def test_a_value_is_masked_by_its_name_however_plain_it_is(text):
    for value in ("hunter" + "two", "p4$$w0rd!" + "é"):
        assert mask(text.replace("@@", value)) == text.replace("@@", "***")


def test_ordinary_text_is_left_alone():
    assert [mask(text) for text in ORDINARY] == ORDINARY


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("postgres://bob:a@b/c" + "@db/x", "postgres://bob:***@db/x"),
        ("password='correct horse' user='bob'", "password='***' user='bob'"),
        ("--password a,b;c=d) --lr 1", "--password *** --lr 1"),
        ("Cookie: theme=dark; id=abc was sent", "Cookie: *** was sent"),
        (f'wandb.login(key="{COMMIT}")', 'wandb.login(key="***")'),
        ("sessions['KEYSECRET" + "666']", "sessions['***']"),
        ('users = {"KEYSECRET' + '666": []}', 'users = {"***": []}'),
        ("--secret /" + "aB3x" * 9 + "K9q", "--secret ***"),
        ("jobs['postgres://bob:" + "aB3x" * 4 + "]", "jobs['postgres://bob:***]"),
    ],
)
def test_the_whole_of_an_awkward_value_is_masked(text, masked):
    assert mask(text) == masked


def test_a_private_key_is_masked_and_the_text_keeps_its_lines():
    body = "\n".join(noise(Random(line), 64) for line in range(3))
    text = f"{DASHES}BEGIN RSA PRIVATE KEY{DASHES}\n@@\n{DASHES}END RSA PRIVATE KEY{DASHES}\nx = 1"
    assert mask(text.replace("@@", body)) == text.replace("@@", "***\n***\n***")


def planted_text(random):
    """Secrets among ordinary text, and what it must become."""
    token = random.choice(issued(random))
    lines = [(token, "***"), *((text, text) for text in random.sample(ORDINARY, 3))]
    for text in random.sample(ANY_VALUE + RANDOM_VALUE, 3):
        lines.append((text.replace("@@", noise(random, 32)), text.replace("@@", "***")))
    random.shuffle(lines)
    between = random.choice(["\n", " | "])
    return [between.join(each) for each in zip(*lines, strict=True)]


def test_planted_secrets_go_and_all_else_stays_in_text_and_in_json():
    random, masker = Random(74), JsonMasker()
    for _ in range(300):
        text, expected = planted_text(random)
        assert mask(text) == expected
        layout = {"ensure_ascii": random.random() < 0.5, "indent": random.choice([None, 1])}
        before, after = (
            json.dumps({"é\\": [text, 1e-5], "password": password, "token": 5}, **layout).encode()
            for text, password in ((text, 'a"b\\c'), (expected, "***"))
        )
        for masked in (mask_json(before), masker.lines(before), masker.values([b"", before])[1]):
            assert json.loads(masked) == json.loads(after)


def test_any_text_masks_to_itself_keeps_its_lines_and_stays_json():
    random = Random(0)
    parts = [*"\"'\\\n =:,;&?/@[]{}()*-é\udc80", "://", "--", "token", "password", "key", "Bearer "]
    parts += ["hf_", "eyJ", "aB3xK9mQ2pLw", "abc", "123", f"PRIVATE KEY{DASHES}", '"""', " = "]
    changed = 0
    for _ in range(5000):
        text = "".join(random.choices(parts, k=random.randrange(40)))
        masked = mask(text)
        changed += masked != text
        assert mask(masked) == masked
        assert len(masked) <= len(text) and masked.count("\n") == text.count("\n")
        assert json.loads(JsonMasker().lines(json.dumps([text]).encode())) == [masked]
    assert changed > 200


def test_json_is_masked_whatever_it_escapes_or_fails_to():
    assert JsonMasker().lines(b'["password\\u003dhunter2"]') == b'["password=***"]'
    assert mask_json(b'"name": "a "b" pwd=\'hunter2",\n') == b'"name": "a "b" pwd=\'***",\n'


HOSTILE = ["key=", "token_", "pwd='", "://a:b@", "eyJ-", '\\"', "['aB3x", "secret=/", "a", " "]


@pytest.mark.parametrize(
    "part", ["".join(HOSTILE), "://a:", *(pytest.param(p, marks=pytest.mark.long) for p in HOSTILE)]
)
def test_a_hostile_megabyte_takes_linear_time(part):
    def seconds(size):
        text, began = "password" + part * (size // len(part)), time.process_time()
        mask(text)
        mask_json(b'"' + text.encode()[: size // 16])
        return time.process_time() - began

    assert seconds(1 << 20) < 100 * max(seconds(1 << 15), 0.005)


def test_a_message_from_an_earlier_release_and_an_error_are_masked():
    text = "--password " + "hunter2"
    process = wire.value(capture_pb2.Process(command=text, switched_off=[text]), Process)
    assert {process.command, *process.switched_off, str(Invalid(text))} == {"--password ***"}


@pytest.mark.parametrize(
    "arguments",
    [["--password", "it's a horse"], ["--password=a b=c horse"], ["db.secret=a \"b' horse"]],
)
def test_an_argument_with_spaces_is_masked_whole(arguments):
    command = mask(join_command(["python", "-c", "x=1; run()", *arguments, "--lr", "3e-4"]))
    assert "horse" not in command
    assert command.startswith("python -c x=1; run() ") and command.endswith(" --lr 3e-4")
