"""How much one call may ask for. Past a limit it is refused at once, before any work or lease."""

# One prompt or conversation, as UTF-8. It leaves 8 bytes a token to a context of 256k tokens, twice what
# English takes, and bounds the time in the tokenizer to a few seconds.
MAX_PROMPT_BYTES = 2 * 1024 * 1024

# Empty messages weigh no bytes, yet each costs a pass of the chat template.
MAX_MESSAGES = 16_384

# Rendering one conversation, in CPU time. Gemma 4's template takes time with the square of the messages.
MAX_TEMPLATE_SECONDS = 10
MAX_TEMPLATE_BYTES = 500 * 1024 * 1024

# Each `[` in a conversation's tool calls whose arguments are text. More could never fit a prompt.
MAX_ARGUMENT_BRACKETS = MAX_PROMPT_BYTES

# Of a message that a prompt leaves open, times `n`. transformers' reply parser keeps it three times for each.
MAX_OPEN_BYTES = 168 * 1024 * 1024

# What `/detokenize` returns. One id can stand for a hundred characters, and decoding holds the GIL.
MAX_DETOKENIZED_CHARACTERS = 16 * MAX_PROMPT_BYTES

# Prompts times `n` in one call. Every sequence is held on the host and sent to the worker at once.
MAX_SEQUENCES = 8192

# Answers to one prompt. Each needs its own cache for what it generates.
MAX_N = 256

# Every stop string is looked for after every token, in the time that the GPU takes for the next one.
MAX_STOP_STRINGS = 64

# In characters. Text that might still become a stop string is held back from the stream.
MAX_STOP_LENGTH = 256

MAX_STOP_TOKEN_IDS = 1024

# Entries of `logit_bias`. They are written into the sampler's table for each sequence.
MAX_LOGIT_BIAS = 4096

# Twice the largest vocabularies. A worker gets a bit for each token, however long the list is.
MAX_ALLOWED_TOKEN_IDS = 524_288

# Each string is tokenised twice. After every token, there is a look-up for each length that a word has.
MAX_BAD_WORDS = 4096
MAX_BAD_WORD_LENGTH = 256  # in characters
MAX_BAD_WORD_TOKENS = 64

# For `no_repeat_ngram_size`. Each lease hashes so many tokens for each of the prompt's.
MAX_NGRAM_SIZE = 128

# Alternatives reported for each token, as in OpenAI's API and vLLM.
MAX_LOGPROBS = 20

# In one HTTP reply that is not streamed, at 16 bytes each. As JSON, so many take over a gigabyte. How long
# answers get is not known beforehand, so this limit is met only on the way.
MAX_REPLY_LOGPROBS = 20_000_000

# A reader that takes nothing for so many seconds, while its buffers are full, is dropped.
SLOW_READER_S = 300.0

# A JSON schema, a regex, a grammar, all choices, or the parameters of all tools that a forced call may use,
# as UTF-8. Each lease compiles it again, on the visitor's quota.
MAX_GRAMMAR_BYTES = 128 * 1024

# Compiling one grammar, with its first mask. Times are CPU time, so a busy machine refuses no more.
MAX_COMPILE_SECONDS = 10
MAX_COMPILE_BYTES = 544 * 1024 * 1024

# Past the next two, an answer ends with stop_reason="grammar". First, taking a token and computing a mask.
MAX_MASK_SECONDS = 2

# What a grammar and all of a call's answers to it may hold in a worker, which compiles it again.
MAX_GUIDE_BYTES = 576 * 1024 * 1024

# The parser weighs every choice at the first token, and gives up at 2,000 alternatives.
MAX_CHOICES = 1024

# Tools in one call, as in OpenAI's API.
MAX_TOOLS = 128

# Of one module of a live adapter. The kernels' scratch memory holds a whole step's rows at that width.
MAX_LORA_RANK = 512

# The adapters of `LoRARequest`s that an engine keeps in host memory, and so the most that one call may name.
MAX_LOADED_ADAPTERS = 64

# Images in one conversation.
MAX_IMAGES = 16

# One image, as a file. Over HTTP the limit on a request's body is lower.
MAX_IMAGE_BYTES = 20 * 1024 * 1024

# A small file can hold a huge image, and each pixel takes 4 bytes once it is decoded. The first limit is
# for one image, and leaves room for a phone's full resolution. The second is for a whole conversation.
MAX_IMAGE_PIXELS = 64_000_000
MAX_PROMPT_PIXELS = 256_000_000

# A shorter side counts as this long. Each row and column costs more than a pixel, in Pillow and to resize.
MIN_COUNTED_SIDE = 2

# What a processor adds to the images that it holds together, before it crops. CLIP's scales the shorter side
# up, so a line of pixels becomes huge. So many take about as much memory as decoding the largest image.
MAX_ADDED_PIXELS = 128_000_000

# The patches of an image, or of one of the crops that its processor cuts it into, in a native tower.
MAX_CROP_PATCHES = 131_072

# The processed images that the main process keeps for later turns, for each native engine.
IMAGE_CACHE_BYTES = 512 * 1024**2
IMAGE_CACHE_ENTRIES = 1024

# What a processor makes of all the images of one call. It is sent to the worker with every lease.
MAX_MEDIA_BYTES = 2 * 1024**3
