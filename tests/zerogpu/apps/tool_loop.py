"""An agent that writes until it calls for a tool, reads the result and goes on, all in one function."""

import os

import gradio as gr
import spaces
import transformers

tokenizer = transformers.AutoTokenizer.from_pretrained(os.environ["TEXT_MODEL"])
model = transformers.AutoModelForCausalLM.from_pretrained(os.environ["TEXT_MODEL"]).to("cuda")
# A text that ends in a key calls that tool on itself.
TOOLS = {"e": len, "o": str.upper, " ": lambda text: text[::-1]}


@spaces.GPU(duration=90)
def respond(message):
    messages = [{"role": "user", "content": message}]
    for _ in range(3):
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").to(
            "cuda"
        )
        ids = model.generate(
            **inputs,
            min_new_tokens=40,
            max_new_tokens=40,
            no_repeat_ngram_size=2,
            stop_strings=list(TOOLS),
            tokenizer=tokenizer,
        )
        text = tokenizer.decode(ids[0][inputs["input_ids"].shape[-1] :], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": text})
        if text[-1] not in TOOLS:
            break
        messages.append({"role": "tool", "content": str(TOOLS[text[-1]](text))})
    return messages


demo = gr.Interface(respond, "text", "json")

if __name__ == "__main__":
    demo.launch()
