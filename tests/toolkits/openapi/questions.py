"""Plain questions over the three public specs, each with the operations that answer it (model-labelled)."""

# The ranking was tuned on these, so they flatter it.
QUESTIONS = [
    ("openai.yaml", "How do I get the chat model to tell me a joke?", ["POST /chat/completions"]),
    ("openai.yaml", "Which models can I use?", ["GET /models"]),
    ("openai.yaml", "Turn this text into spoken audio", ["POST /audio/speech"]),
    ("openai.yaml", "Make a picture from a description", ["POST /images/generations"]),
    ("openai.yaml", "Get an embedding vector for a sentence", ["POST /embeddings"]),
    (
        "openai.yaml",
        "Stop a fine-tuning job that is still running",
        ["POST /fine_tuning/jobs/{fine_tuning_job_id}/cancel"],
    ),
    ("openai.yaml", "Check whether some text is harmful", ["POST /moderations"]),
    ("openai.yaml", "How much money has my organization spent?", ["GET /organization/costs"]),
    ("petstore.yaml", "Which pets are still available?", ["GET /pet/findByStatus"]),
    ("petstore.yaml", "I want to buy a pet", ["POST /store/order"]),
    ("petstore.yaml", "Remove a user's account", ["DELETE /user/{username}"]),
    ("petstore.yaml", "Add a photo to a pet", ["POST /pet/{petId}/uploadImage"]),
    ("petstore.yaml", "How many pets does the store have in stock?", ["GET /store/inventory"]),
    ("slack.json", "Send a message to a channel", ["POST /chat.postMessage"]),
    ("slack.json", "Find a person by their email address", ["GET /users.lookupByEmail"]),
    ("slack.json", "What was said recently in a channel?", ["GET /conversations.history"]),
    ("slack.json", "Put a thumbs-up reaction on a message", ["POST /reactions.add"]),
    ("slack.json", "Who is in this channel?", ["GET /conversations.members"]),
    ("slack.json", "Remind me to call the bank tomorrow", ["POST /reminders.add"]),
    ("slack.json", "Change the topic of a channel", ["POST /conversations.setTopic"]),
]

# Written after the ranking was tuned on those above, and never used to tune it.
FRESH = [
    ("openai.yaml", "Write down what is said in this audio recording", ["POST /audio/transcriptions"]),
    ("openai.yaml", "Get rid of a file that I uploaded", ["DELETE /files/{file_id}"]),
    ("openai.yaml", "Is my batch finished yet?", ["GET /batches/{batch_id}"]),
    ("openai.yaml", "Invite a colleague to the organization", ["POST /organization/invites"]),
    (
        "openai.yaml",
        "Look for relevant passages in a vector store",
        ["POST /vector_stores/{vector_store_id}/search"],
    ),
    ("openai.yaml", "Download the finished video", ["GET /videos/{video_id}/content"]),
    ("petstore.yaml", "Sign in with my password", ["GET /user/login"]),
    ("petstore.yaml", "Cancel my order", ["DELETE /store/order/{orderId}"]),
    ("petstore.yaml", "Tell me about pet number 7", ["GET /pet/{petId}"]),
    ("slack.json", "Have a message go out at nine tomorrow", ["POST /chat.scheduleMessage"]),
    ("slack.json", "Is Sam online right now?", ["GET /users.getPresence"]),
    ("slack.json", "Show the replies in a thread", ["GET /conversations.replies"]),
    ("slack.json", "Fix a typo in a message that I sent", ["POST /chat.update"]),
    ("slack.json", "Turn on do not disturb for an hour", ["POST /dnd.setSnooze"]),
    (
        "slack.json",
        "Make a new private channel",
        ["POST /conversations.create", "POST /admin.conversations.create"],
    ),
]
