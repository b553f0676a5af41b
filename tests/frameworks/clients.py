"""The frameworks, configured as docs/clients.md says. It runs in their own environment.

Given a framework, a URL and a key, it prints what each of its clients answered or raised.
"""

import json
import sys

QUERY = "Where is the key?"
TEXTS = ["The sky is blue.", "The key is under the mat.", "rain " * 300, "A cat sat."]


def langchain(url, key):
    from langchain_cohere import CohereRerank
    from langchain_core.documents import Document
    from langchain_huggingface import HuggingFaceEndpointEmbeddings
    from langchain_openai import OpenAIEmbeddings

    def embed(texts, **settings):
        client = OpenAIEmbeddings(model="vectors", base_url=f"{url}/v1", api_key=key, **settings)
        return client.embed_documents(texts)

    def rerank():
        client = CohereRerank(model="score", base_url=url, cohere_api_key=key)
        ranked = client.compress_documents(list(map(Document, TEXTS)), QUERY)
        return [(found.page_content, found.metadata["relevance_score"]) for found in ranked]

    return {
        "OpenAIEmbeddings": lambda: embed(TEXTS, check_embedding_ctx_length=False),
        "OpenAIEmbeddings, by default": lambda: embed(TEXTS),
        "OpenAIEmbeddings, by default, many": lambda: embed(TEXTS * 250),
        "HuggingFaceEndpointEmbeddings": lambda: HuggingFaceEndpointEmbeddings(model=url),
        "CohereRerank": rerank,
    }


def llama_index(url, key):
    from llama_index.core.schema import NodeWithScore, TextNode
    from llama_index.embeddings.openai_like import OpenAILikeEmbedding
    from llama_index.embeddings.text_embeddings_inference import TextEmbeddingsInference
    from llama_index.postprocessor.jinaai_rerank import JinaRerank
    from llama_index.postprocessor.tei_rerank import TextEmbeddingInference

    def embed(base_url):
        client = TextEmbeddingsInference("vectors", base_url=base_url, auth_token=key)
        return client.get_text_embedding_batch(TEXTS)

    def embed_as_openai():
        client = OpenAILikeEmbedding("vectors", api_base=f"{url}/v1", api_key=key)
        return client.get_text_embedding_batch(TEXTS)

    def rerank(client):
        nodes = [NodeWithScore(node=TextNode(text=text)) for text in TEXTS]
        return [(n.text, n.score) for n in client.postprocess_nodes(nodes, query_str=QUERY)]

    def tei(base_url):
        return TextEmbeddingInference(top_n=3, base_url=base_url, auth_token=f"Bearer {key}")

    def jina(model):
        return JinaRerank(top_n=3, model=model, base_url=f"{url}/v1", api_key=key)

    return {
        "TextEmbeddingsInference": lambda: embed(url),
        "TextEmbeddingsInference, by name": lambda: embed(f"{url}/models/vectors"),
        "OpenAILikeEmbedding": embed_as_openai,
        "TextEmbeddingInference": lambda: rerank(tei(url)),
        "TextEmbeddingInference, by name": lambda: rerank(tei(f"{url}/models/score")),
        "JinaRerank": lambda: rerank(jina("score")),
        "JinaRerank, wrong model": lambda: rerank(jina("absent")),
    }


def haystack(url, key):
    from haystack import Document
    from haystack.utils import Secret
    from haystack_integrations.components.embedders import huggingface_api as embedders
    from haystack_integrations.components.rankers import huggingface_api as rankers

    documents, token = [Document(content=text) for text in TEXTS], Secret.from_token(key)

    def embedder(kind, address):
        return kind("text_embeddings_inference", {"url": address}, token=token)

    def embed_documents(address):
        done = embedder(embedders.HuggingFaceAPIDocumentEmbedder, address).run(documents)
        return [document.embedding for document in done["documents"]]

    def embed_texts(address):
        client = embedder(embedders.HuggingFaceAPITextEmbedder, address)
        return [client.run(text)["embedding"] for text in TEXTS]

    def embed_sparse():
        address = f"{url}/models/terms@1"
        client = embedders.HuggingFaceTEISparseDocumentEmbedder(api_base_url=address, token=token)
        return [found.sparse_embedding.to_dict() for found in client.run(documents)["documents"]]

    def rerank():
        done = rankers.HuggingFaceTEIRanker(url=url, top_k=3, token=token).run(QUERY, documents)
        return [(document.content, document.score) for document in done["documents"]]

    named = f"{url}/models/vectors"
    return {
        "HuggingFaceAPIDocumentEmbedder": lambda: embed_documents(named),
        "HuggingFaceAPIDocumentEmbedder, TEI's route": lambda: embed_documents(f"{url}/embed"),
        "HuggingFaceAPIDocumentEmbedder, at the root": lambda: embed_documents(url),
        "HuggingFaceAPITextEmbedder": lambda: embed_texts(named),
        "HuggingFaceAPITextEmbedder, at the root": lambda: embed_texts(url),
        "HuggingFaceTEISparseDocumentEmbedder": embed_sparse,
        "HuggingFaceTEIRanker": rerank,
    }


def litellm(url, key):
    import litellm

    def embed():
        reply = litellm.embedding("openai/vectors", TEXTS, api_base=f"{url}/v1", api_key=key)
        return [row["embedding"] for row in reply.data]

    def rerank(model, api_base=url):
        reply = litellm.rerank(model, QUERY, TEXTS, top_n=3, api_base=api_base, api_key=key)
        return [(TEXTS[found["index"]], found["relevance_score"]) for found in reply.results]

    # Not `huggingface/`: it looks every model up on the Hub, and has no switch for that.
    return {
        "embedding, openai": embed,
        "rerank, cohere": lambda: rerank("cohere/score"),
        "rerank, jina_ai": lambda: rerank("jina_ai/score"),
        "rerank, hosted_vllm": lambda: rerank("hosted_vllm/score", f"{url}/v1"),
        "rerank, hosted_vllm, at the root": lambda: rerank("hosted_vllm/score"),
    }


def _outcome(call):
    try:
        return {"answer": call()}
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}


def _main(framework, url, key):
    strays = []

    def stay_on_loopback(event, arguments):
        """A release that finds something new to contact fails the tests, and reaches nothing."""
        if event == "socket.getaddrinfo":
            host = arguments[0]
        elif event == "socket.connect":
            host = arguments[1][0]
        else:
            return
        if host not in ("127.0.0.1", b"127.0.0.1"):
            strays.append(str(host))
            raise OSError(f"{host} is not the server under test")

    sys.addaudithook(stay_on_loopback)
    outcomes = {name: _outcome(call) for name, call in globals()[framework](url, key).items()}
    print(json.dumps({"outcomes": outcomes, "strays": strays}))


if __name__ == "__main__":
    _main(*sys.argv[1:])
