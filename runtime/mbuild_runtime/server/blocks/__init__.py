"""What OpenAI's Responses API and Anthropic's Messages API share.

In both, a conversation and a reply are lists of typed blocks, and a stream has typed events.
"""
